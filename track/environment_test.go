package track_test

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/track"
)

var settings = track.Environment{
	AWS:   track.AWS{SecretAccessKey: "hunter2", Region: "north"},
	WandB: track.WandB{APIKey: "hunter3", Tags: []string{"a", "b"}},
	Extra: map[string]track.Secret{"GALLOP_TEST_EXTRA": "hunter4", "WANDB_WATCH": "all"},
}

func TestExport(t *testing.T) {
	want := map[string]string{
		"AWS_SECRET_ACCESS_KEY": "hunter2", "AWS_REGION": "north", "AWS_PROFILE": "before",
		"WANDB_API_KEY": "hunter3", "WANDB_TAGS": "a,b", "WANDB_PROJECT": "before", "WANDB_WATCH": "all",
		"TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "false", "GALLOP_TEST_EXTRA": "hunter4",
	}
	for name := range want {
		t.Setenv(name, "before")
	}
	err := track.Environment{AWS: settings.AWS, Extra: map[string]track.Secret{"KEY=hunter5": ""}}.Export()
	require.ErrorContains(t, err, `"KEY"`)
	require.NotContains(t, err.Error(), "hunter")
	require.Equal(t, "before", os.Getenv("AWS_REGION"))

	require.NoError(t, track.Environment{}.Export())
	require.Equal(t, "false", os.Getenv("WANDB_WATCH"))
	require.NoError(t, settings.Export())
	for name, value := range want {
		require.Equal(t, value, os.Getenv(name), name)
	}
}

func TestSecretsAreNeverShown(t *testing.T) {
	var shown strings.Builder
	fmt.Fprintf(&shown, "%v %+v %#v %s %q", settings, settings, settings, settings.WandB.APIKey, settings.WandB.APIKey)
	require.NoError(t, json.NewEncoder(&shown).Encode(settings))
	slog.New(slog.NewTextHandler(&shown, nil)).Info("", "all", settings, "key", settings.WandB.APIKey)
	slog.New(slog.NewJSONHandler(&shown, nil)).Info("", "all", settings, "key", settings.WandB.APIKey)
	require.Contains(t, shown.String(), "north")
	require.NotContains(t, shown.String(), "hunter")
}
