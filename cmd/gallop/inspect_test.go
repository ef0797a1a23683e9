package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func inspectWithoutRuntime(t *testing.T, path string) (output string, code int) {
	cmd := exec.Command(os.Args[0], "-test.run=^TestInspectWeights$")
	cmd.Env = append(os.Environ(), "GALLOP_TEST_INSPECT="+path, "GALLOP_RUNTIME="+t.TempDir())
	out, _ := cmd.CombinedOutput()
	return string(out), cmd.ProcessState.ExitCode()
}

func TestInspectAnArchive(t *testing.T) {
	dir := t.TempDir()
	oracle.Run(t, `
		twice = torch.library.custom_op("mine::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
		twice.register_fake(torch.empty_like)
		m, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.ones(2, 3)
		torch.export.save(torch.export.export(m, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]), dir + "/good.pt2")
		m.register_forward_hook(lambda m, x, y: twice(y))
		torch.export.save(torch.export.export(m, (x,)), dir + "/bad.pt2")`, oracle.Vars{"dir": dir})
	good := filepath.Join(dir, "model.bin")
	require.NoError(t, os.Rename(filepath.Join(dir, "good.pt2"), good))
	var out bytes.Buffer
	require.Zero(t, run(t.Context(), []string{"inspect", good}, &out, &out), &out)
	for _, line := range []string{
		`0.weight +float32 +\[4 3\]`, `1.running_var +float32`, `parameters: +24`, `input: +input float32\[s\d+, 3\]`,
		`output: +output float32\[s\d+, 4\]`, `training only, since it has batch norm`, `all supported`,
	} {
		assert.Regexp(t, line, out.String())
	}
	text, code := inspectWithoutRuntime(t, filepath.Join(dir, "bad.pt2"))
	assert.Equal(t, 1, code)
	assert.Regexp(t, `unsupported: +mine::twice: .*\noperators: +not looked up`, text)

	require.NoError(t, os.Truncate(filepath.Join(dir, "bad.pt2"), 999))
	text, code = inspectWithoutRuntime(t, filepath.Join(dir, "bad.pt2"))
	assert.Equal(t, 1, code)
	assert.Contains(t, text, "truncated")
}

func TestInspectWeights(t *testing.T) {
	if path := os.Getenv("GALLOP_TEST_INSPECT"); path != "" {
		os.Exit(run(t.Context(), []string{"inspect", path}, os.Stdout, os.Stderr))
	}
	table := torch.Full([]int{100, 8}, 1.5)
	tensors := map[string]*torch.Tensor{"embed": table, "head": table, "odd\x1b": torch.FromScalar(3)}
	const rows = `NAME       DTYPE    SHAPE    SIZE
embed      float32  [100 8]  3.1 KiB
head       float32  [100 8]  tied to embed
"odd\x1b"  int64    []       8 B
`
	for _, c := range []struct {
		name, damaged, summary, complaint string
		damage                            func([]byte) []byte
	}{
		{"m.safetensors", "m.safetensors", "safetensors\ntensors:   2\nelements:  801\n", "truncated", func(b []byte) []byte { return b[:len(b)-1] }},
		{"m.safetensors.index.json", "m-00001-of-00001.safetensors", "shards:    1\n", "empty", func([]byte) []byte { return nil }},
		{"m.pt", "m.pt", "torch.save\n", "checksum", func(b []byte) []byte { return bytes.Replace(b, []byte{0xc0, 0x3f}, []byte{0xc1, 0x3f}, 1) }},
	} {
		dir := t.TempDir()
		path, damaged := filepath.Join(dir, c.name), filepath.Join(dir, c.damaged)
		require.NoError(t, weights.Save(t.Context(), path, tensors))
		out, code := inspectWithoutRuntime(t, path)
		assert.Zero(t, code)
		assert.Contains(t, out, rows)
		assert.Contains(t, out, c.summary)

		data, err := os.ReadFile(damaged)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(damaged, c.damage(data), 0o600))
		out, code = inspectWithoutRuntime(t, path)
		assert.Equal(t, 1, code)
		assert.Contains(t, out, damaged)
		assert.Contains(t, out, c.complaint)
	}
}
