package track_test

import (
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/track"
)

func TestNames(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		g := ranks.Group(t)
		name := func(config any) track.Name {
			n, err := track.NewName(t.Context(), g, "org/gpt2", config)
			require.NoError(t, err)
			return n
		}
		config := struct {
			LR    float64
			Batch int
			Key   track.Secret
		}{0.1, 8, "one"}
		rank := strconv.Itoa(g.Rank())

		t.Setenv("BEAKER_JOB_ID", "")
		t.Setenv("SLURM_JOB_ID", "")
		t.Setenv("TORCHELASTIC_RUN_ID", "none")
		first := name(config)
		require.Regexp(t, `^org_gpt2_[0-9a-f]{6}$`, first.Group)
		require.Regexp(t, `^`+first.Group+`_\d{8}-\d{6}_`+rank+`$`, first.Run)
		shared, err := dist.AllGatherValues(t.Context(), g, first.Run[:len(first.Run)-1])
		require.NoError(t, err)
		require.Equal(t, shared[0], shared[1])

		require.Equal(t, first.Group, name(map[string]any{"Key": track.Secret("two"), "Batch": 8, "LR": 0.1}).Group)
		config.Batch++
		require.NotEqual(t, first.Group, name(config).Group)

		for _, variable := range []string{"TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "BEAKER_JOB_ID"} {
			t.Setenv(variable, variable[:3]+rank)
			n := name(config)
			require.Equal(t, n.Group+"_"+variable[:3]+"0_"+rank, n.Run)
		}
		_, err = track.NewName(t.Context(), g, "m", os.Exit)
		require.ErrorContains(t, err, "must encode as JSON")
	})
}
