package examples

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/internal/testing/s3"
	_ "github.com/gallop-ml/gallop/remote/s3"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func fashion(t *testing.T) string {
	t.Helper()
	dir := os.Getenv("GALLOP_TEST_FASHION_MNIST")
	require.NotEmpty(t, dir, "GALLOP_TEST_FASHION_MNIST is not set: run the tests with scripts/test")
	return dir
}

func mnist(t *testing.T, ranks int, args ...string) *job {
	return launch(t, ranks, "mnist", append([]string{"--data", fashion(t)}, args...)...)
}

func torchrun(t *testing.T, size int, args ...string) *job {
	return command(t, oracle.Python(t), append([]string{
		"-m", "torch.distributed.run", "--nproc-per-node", strconv.Itoa(size),
		"--master-addr", "127.0.0.1", "--master-port", strconv.Itoa(ranks.FreePort(t)),
	}, args...)...).with("GLOO_SOCKET_IFNAME=lo")
}

func load(t *testing.T, path string) map[string]*torch.Tensor {
	t.Helper()
	tensors, err := weights.Load(t.Context(), path)
	require.NoError(t, err)
	return tensors
}

func TestSlowOneEpochOfFashionMNIST(t *testing.T) {
	for _, c := range []struct {
		args  []string
		floor float64
	}{
		{nil, 0.83},
		{[]string{"--model", "cnn"}, 0.86},
		{[]string{"--precision", "bf16"}, 0.82},
		{[]string{"--precision", "fp16", "--strategy", "sharded"}, 0.82},
		{[]string{"--precision", "fp8", "--workers", "2"}, 0.82},
		{[]string{"--strategy", "fsdp"}, 0.83},
	} {
		s := mnist(t, 2, c.args...).finish(t)
		require.GreaterOrEqual(t, s.Accuracy, c.floor)
		require.Equal(t, []int{469, 10000}, []int{s.Steps, s.Evaluated})
		require.Positive(t, s.Seconds)
	}
}

func TestTheMLPEqualsPyTorchsBitForBit(t *testing.T) {
	dir := t.TempDir()
	want, got := filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "got.safetensors")
	for size, jobs := range map[int][]*job{
		1: {mnist(t, 0, "--export", got)},
		2: {
			mnist(t, 2, "--export", got),
			torchrun(t, 2, "--no-python", filepath.Join(bin, "mnist"), "--data", fashion(t), "--export", got),
		},
	} {
		python := torchrun(t, size, "testdata/mnist_ddp.py", fashion(t), want)
		require.NoError(t, python.Run(), "%s", &python.stderr)
		for _, j := range jobs {
			j.with("GALLOP_KERNELS=pytorch").finish(t)
			oracle.EqualDicts(t, load(t, want), load(t, got))
			require.NoError(t, os.Remove(got))
		}
	}
}

// Over a whole epoch, differences in rounding grow until only the metrics can be compared.
func TestSlowAccumulationTracksTheLargerBatch(t *testing.T) {
	dir := t.TempDir()
	whole, parts := filepath.Join(dir, "whole.safetensors"), filepath.Join(dir, "parts.safetensors")
	a := mnist(t, 2, "--steps", "20", "--batch-size", "64", "--export", whole).finish(t)
	b := mnist(t, 2, "--steps", "20", "--batch-size", "16", "--accumulate", "4", "--export", parts).finish(t)
	require.InDelta(t, a.Loss, b.Loss, 1e-5)
	oracle.CloseDicts(t, load(t, whole), load(t, parts), 1e-4)
}

func idx(items []byte, shape ...uint32) []byte {
	file := binary.BigEndian.AppendUint32(nil, 0x0800+uint32(len(shape)))
	for _, size := range shape {
		file = binary.BigEndian.AppendUint32(file, size)
	}
	return append(file, items...)
}

// tinySet returns a folder of five images, in which one file is replaced if it is named.
func tinySet(t *testing.T, name string, content []byte) string {
	t.Helper()
	dir := t.TempDir()
	for _, prefix := range []string{"train", "t10k"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, prefix+"-images-idx3-ubyte"), idx(bytes.Repeat([]byte{0, 9, 200, 31, 7}, 784), 5, 28, 28), 0o644))
		require.NoError(t, os.WriteFile(filepath.Join(dir, prefix+"-labels.idx1-ubyte"), idx([]byte{0, 1, 2, 3, 9}, 5), 0o644))
	}
	if name != "" {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	return dir
}

func TestMNISTNamesBadInput(t *testing.T) {
	const images, labels = "train-images-idx3-ubyte", "t10k-labels.idx1-ubyte"
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = w.Write(idx(make([]byte, 5*784), 5, 28, 28))
	require.NoError(t, w.Close())
	for _, c := range []struct {
		name    string
		content []byte
		want    string
	}{
		{images, nil, "truncated"},
		{images, idx(make([]byte, 100), 5, 28, 28), "truncated"},
		{images, zipped.Bytes()[:zipped.Len()-4], "truncated"},
		{images, []byte("<html>404 Not Found</html>"), "not an IDX file"},
		{images, idx(make([]byte, 5*4), 5, 2, 2), "[2 2], not [28 28]"},
		{images, idx(nil, 1<<31, 28, 28), "2147483648 items"},
		{images, idx(make([]byte, 4*784), 4, 28, 28), "has 4 images"},
		{labels, idx([]byte{0, 1, 2, 3, 10}, 5), "the label 10"},
	} {
		dir := tinySet(t, c.name, c.content)
		message := launch(t, 0, "mnist", "--data", dir).fails(t)
		require.Contains(t, message, c.want)
		require.Contains(t, message, filepath.Join(dir, c.name))
	}
	require.Contains(t, launch(t, 2, "mnist", "--data", t.TempDir()).fails(t), images+" is missing")
	require.Contains(t, launch(t, 0, "mnist").fails(t), "--data must name")
	require.Contains(t, mnist(t, 0, "--batch-size", "0").fails(t), "--batch-size")
	require.Contains(t, mnist(t, 0).with("GALLOP_KERNELS=fast").fails(t), `GALLOP_KERNELS: "fast"`)
	require.Contains(t, mnist(t, 0).with("GALLOP_RUNTIME=", "GALLOP_HOME="+t.TempDir()).fails(t), "run `gallop setup`")
}

func TestResumeFromS3AndInspect(t *testing.T) {
	server := s3.Start(t)
	dir := t.TempDir()
	set := tinySet(t, "", nil)
	run := func(args ...string) summary {
		return launch(t, 2, "mnist", append([]string{"--data", set, "--model", "cnn", "--batch-size", "2"}, args...)...).finish(t)
	}
	want := run("--steps", "5", "--export", filepath.Join(dir, "want.safetensors"))
	require.Equal(t, 5, want.Evaluated)
	run("--steps", "3", "--checkpoint", server.URL("run"), "--save-every", "1", "--keep", "2")
	for range 2 { // the second time, there is nothing left to do
		got := run("--steps", "5", "--checkpoint", server.URL("run"), "--keep", "2", "--export", server.URL("got.safetensors"))
		require.Equal(t, []any{5, want.Loss}, []any{got.Steps, got.Loss})
	}
	oracle.EqualDicts(t, load(t, filepath.Join(dir, "want.safetensors")), load(t, server.URL("got.safetensors")))

	inspect := command(t, filepath.Join(bin, "gallop"), "inspect", server.URL("run"))
	require.NoError(t, inspect.Run(), "%s", &inspect.stderr)
	require.Regexp(t, `^CHECKPOINT.*\n.*step-00000005-2\S* +whole +5 +2 .* model .*\n.*step-00000003-2\S* +whole +3 .*\n$`, inspect.stdout.String())

	local := filepath.Join(dir, "run")
	run("--steps", "1", "--checkpoint", local)
	file := filepath.Join(local, "step-00000001", "model.safetensors")
	content := read(t, file)
	content[len(content)/2] ^= 1
	require.NoError(t, os.WriteFile(file, content, 0o644))
	for _, path := range []string{local, filepath.Dir(file)} {
		require.Contains(t, command(t, filepath.Join(bin, "gallop"), "inspect", path).fails(t), file+" does not match its checksum")
	}
}

func TestSlowAShardedCheckpointOnS3ResumesAndMerges(t *testing.T) {
	server := s3.Start(t)
	dir := t.TempDir()
	set := tinySet(t, "", nil)
	want, merged := filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "merged.safetensors")
	run := func(args ...string) summary {
		return launch(t, 2, "mnist", append([]string{"--data", set, "--model", "cnn", "--batch-size", "2", "--strategy", "fsdp"}, args...)...).finish(t)
	}
	require.Equal(t, 5, run("--steps", "5", "--export", want).Evaluated)
	run("--steps", "3", "--checkpoint", server.URL("run"))
	run("--steps", "5", "--checkpoint", server.URL("run"))

	inspect := command(t, filepath.Join(bin, "gallop"), "inspect", server.URL("run"))
	require.NoError(t, inspect.Run(), "%s", &inspect.stderr)
	require.Regexp(t, `^CHECKPOINT.*\n.*step-00000005\S* +whole +5 +2 .* model .*\n`, inspect.stdout.String())

	merge := command(t, filepath.Join(bin, "gallop"), "merge", server.URL("run"), merged)
	require.NoError(t, merge.Run(), "%s", &merge.stderr)
	oracle.EqualDicts(t, load(t, want), load(t, merged))
	require.Contains(t, command(t, filepath.Join(bin, "gallop"), "merge", dir, merged).fails(t), "holds no checkpoint")
}
