package examples

import (
	"bytes"
	"image/png"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func dcgan(t *testing.T, steps int, args ...string) *job {
	small := []string{"--data", fashion(t), "--width", "8", "--batch-size", "16", "--lr", "2e-3", "--steps", strconv.Itoa(steps)}
	return launch(t, 2, "dcgan", append(small, args...)...)
}

func TestSlowDCGANLearnsAndResumesExactly(t *testing.T) {
	dir := t.TempDir()
	want, got, run := filepath.Join(dir, "want.png"), filepath.Join(dir, "got.png"), filepath.Join(dir, "run")
	before := dcgan(t, 1, "--checkpoint", run).finish(t)
	after := dcgan(t, 100, "--checkpoint", run, "--image", got).finish(t)
	require.Equal(t, 100, after.Steps)
	require.Less(t, after.PixelError, 0.75*before.PixelError)

	dcgan(t, 100, "--image", want).finish(t)
	requireSameFile(t, want, got)
	_, err := png.Decode(bytes.NewReader(read(t, got)))
	require.NoError(t, err)
}

func TestSlowDCGANIsTheSameFullySharded(t *testing.T) {
	require.InEpsilon(t, dcgan(t, 5).finish(t).PixelError, dcgan(t, 5, "--strategy", "fsdp").finish(t).PixelError, 1e-4)
}

func TestDCGANHasNoLayerForFloat8AndSaysSo(t *testing.T) {
	j := dcgan(t, 2, "--precision", "fp8")
	require.Equal(t, 2, j.finish(t).Steps)
	require.Contains(t, j.stderr.String(), "it computes in bf16")
}
