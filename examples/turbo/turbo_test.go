package turbo_test

import (
	"errors"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/examples/turbo"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestPixelsArePillowsAndDamageIsAnError(t *testing.T) {
	script, err := os.ReadFile("../../data/vision/testdata/forms.py")
	require.NoError(t, err)
	py := oracle.RunOldest(t, string(script), nil)
	var files map[string][]byte
	py.Decode("files", &files)
	wanted := py.Dict("{name: pillow(content) for name, content in files.items()}")
	leftToGo := regexp.MustCompile(`webp|CMYK|4x2|palette|png P|png 1|interlaced`)
	decoder := vision.Decoder{Pixels: turbo.Pixels}
	require.NotEmpty(t, files)
	for name, content := range files {
		got, err := decoder.Decode(content)
		require.NoError(t, err, name)
		_, err = turbo.Pixels(content)
		if leftToGo.MatchString(name) && errors.Is(err, errors.ErrUnsupported) {
			continue
		}
		require.NoError(t, err, name)
		oracle.Equal(t, wanted[name], got, name)
	}
	for _, name := range []string{"jpeg restarts", "jpeg progressive", "png RGB"} {
		content := files[name]
		for size := 0; size < len(content); size += 37 {
			_, err := decoder.Decode(content[:size])
			assert.Error(t, err, "%s cut at %d", name, size)
		}
	}
	for at := 0; at < len(files["png RGBA"]); at += 13 {
		damaged := slices.Clone(files["png RGBA"])
		damaged[at] ^= 0x40
		torch.Scope(func() { _, err = decoder.Decode(damaged) })
		assert.Error(t, err, "a bit of byte %d", at)
	}
}
