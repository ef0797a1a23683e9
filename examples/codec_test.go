package examples

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data/audio"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/torch"
)

func speech(t *testing.T) string {
	dir := os.Getenv("GALLOP_TEST_SPEECH")
	require.NotEmpty(t, dir, "GALLOP_TEST_SPEECH must name the folder of pocketsphinx-testdata, as scripts/test makes it")
	return dir
}

// tones writes a few short sounds, of different rates and channels.
func tones(t *testing.T) string {
	dir := t.TempDir()
	for i, rate := range []int{8000, 16000, 22050, 44100, 16000, 16000} {
		frames := []int{rate / 2, rate, 300}[i%3]
		tone := torch.Arange(frames).MulScalar(2 * math.Pi * float64(100+40*i) / float64(rate)).Sin().MulScalar(0.1)
		require.NoError(t, audio.WriteWAV(t.Context(), filepath.Join(dir, fmt.Sprint(i, ".wav")), tone.Repeat(1+i%2, 1), audio.WAVConfig{Rate: rate}))
	}
	return dir
}

func smallCodec(dir string, steps int, args ...string) []string {
	return append([]string{"--data", dir, "--width", "8", "--batch-size", "2", "--seconds", "0.128", "--steps", strconv.Itoa(steps)}, args...)
}

// codecSummary is what the codec adds to the summary of a job that has finished.
func codecSummary(t *testing.T, j *job) (s struct {
	SNR     float64 `json:"snr_db"`
	Skipped int
}) {
	require.NoError(t, json.Unmarshal(j.stdout.Bytes(), &s))
	return s
}

func TestSlowCodecLearnsSpeech(t *testing.T) {
	out := t.TempDir()
	j := launch(t, 2, "codec", "--data", speech(t), "--seconds", "0.25", "--steps", "200", "--reconstructions", out)
	s := j.finish(t)
	require.Less(t, s.EvalLoss, 0.45*s.EvalLossBefore)

	// The files are the speech and a likeness of it, and the summary measures them.
	sounds, err := audio.OpenFolder(t.Context(), speech(t), audio.FolderConfig{Rate: 16000})
	require.NoError(t, err)
	snr := 0.0
	for i, path := range sounds.Paths() {
		sound := func(path string) *torch.Tensor {
			samples, rate, err := audio.Read(t.Context(), path)
			require.NoError(t, err)
			require.Equal(t, 16000, rate)
			return samples
		}
		want, decoded := sound(path), sound(filepath.Join(out, fmt.Sprint(i, "-decoded.wav")))
		require.True(t, want.Equal(sound(filepath.Join(out, fmt.Sprint(i, "-original.wav")))))
		snr += 10 * math.Log10(want.Square().Sum().Item()/decoded.Sub(want).Square().Sum().Item()) / float64(sounds.Len())
	}
	require.Greater(t, snr, 2.0)
	require.InDelta(t, snr, codecSummary(t, j).SNR, 0.05)
}

// requireCodecResumes stops a run in the middle of an epoch, and returns the summary of one that was not stopped.
func requireCodecResumes(t *testing.T, start func(steps int, args ...string) *job) summary {
	want, got, run := t.TempDir(), t.TempDir(), t.TempDir()
	outputs := func(dir string) []string {
		return []string{"--export", filepath.Join(dir, "codec.safetensors"), "--reconstructions", dir}
	}
	unbroken := start(20, outputs(want)...).finish(t)
	start(7, "--checkpoint", run).finish(t)
	resumed := start(20, append(outputs(got), "--checkpoint", run, "--workers", "2")...).finish(t)
	require.Equal(t, unbroken.Loss, resumed.Loss)
	require.Less(t, resumed.EvalLossBefore, unbroken.EvalLossBefore)
	for _, name := range []string{"codec.safetensors", "0-decoded.wav", "1-decoded.wav"} {
		requireSameFile(t, filepath.Join(want, name), filepath.Join(got, name))
	}
	return unbroken
}

func TestSlowCodecResumesExactly(t *testing.T) {
	for _, flags := range []string{"--strategy ddp", "--strategy sharded --precision fp16", "--strategy fsdp --precision bf16 --accumulate 2"} {
		t.Run(flags, func(t *testing.T) {
			s := requireCodecResumes(t, func(steps int, args ...string) *job {
				return launch(t, 2, "codec", smallCodec(speech(t), steps, append(args, strings.Fields(flags)...)...)...)
			})
			require.Less(t, s.EvalLoss, 0.75*s.EvalLossBefore)
		})
	}
}

func TestSlowCodecIsTheSameUnderEveryStrategy(t *testing.T) {
	dir := tones(t)
	for _, precision := range []string{"fp32", "bf16", "fp16"} {
		want := launch(t, 2, "codec", smallCodec(dir, 4, "--precision", precision)...).finish(t)
		for _, strategy := range []string{"sharded", "fsdp"} {
			got := launch(t, 2, "codec", smallCodec(dir, 4, "--precision", precision, "--strategy", strategy)...).finish(t)
			require.InEpsilon(t, want.Loss, got.Loss, 1e-2, "%s %s", precision, strategy)
		}
	}
}

func TestCodecHasNoLayerForFloat8AndSaysSo(t *testing.T) {
	j := launch(t, 0, "codec", "--data", tones(t), "--epochs", "2", "--batch-size", "4", "--seconds", "0.1", "--precision", "fp8")
	require.Equal(t, 4, j.finish(t).Steps)
	require.Contains(t, j.stderr.String(), "it computes in bf16")
}

func TestCodecNamesABadFileOrSkipsIt(t *testing.T) {
	dir := tones(t)
	bad := filepath.Join(dir, "1.wav")
	require.NoError(t, os.Truncate(bad, 1000))
	require.Contains(t, launch(t, 2, "codec", smallCodec(dir, 4, "--strategy", "fsdp")...).fails(t), bad+": the file is cut short")
	j := launch(t, 2, "codec", smallCodec(dir, 20, "--skip-bad", "1")...)
	require.Equal(t, 20, j.finish(t).Steps)
	require.Equal(t, 1, codecSummary(t, j).Skipped)
}

func TestCodecRefusesBadFlags(t *testing.T) {
	for message, args := range map[string][]string{
		"--data is required":    nil,
		"no .wav or .flac file": {"--data", t.TempDir()},
		"--seconds is 0.01":     {"--data", t.TempDir(), "--seconds", "0.01"},
		"--width must be":       {"--data", t.TempDir(), "--width", "1"},
		"not a directory":       {"--data", tones(t), "--steps", "1000000", "--reconstructions", filepath.Join(bin, "codec", "out")},
	} {
		require.Contains(t, launch(t, 0, "codec", args...).fails(t), message)
	}
}

func TestGPUCodecLearnsAndResumesExactly(t *testing.T) {
	gpu.Need(t, 1)
	dir := tones(t)
	for _, flags := range []string{"--precision fp16", "--precision bf16 --strategy fsdp"} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			s := requireCodecResumes(t, func(steps int, args ...string) *job {
				return onGPUs(t, 2, "codec", smallCodec(dir, steps, append(args, strings.Fields(flags+" --deterministic")...)...)...)
			})
			require.Less(t, s.EvalLoss, s.EvalLossBefore)
		})
	}
}
