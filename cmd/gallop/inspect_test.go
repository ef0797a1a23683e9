package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func TestInspectWeights(t *testing.T) {
	if path := os.Getenv("GALLOP_TEST_INSPECT"); path != "" {
		os.Exit(run(t.Context(), []string{"inspect", path}, os.Stdout, os.Stderr))
	}
	inspect := func(path string) (string, int) { // in a process that has no runtime
		cmd := exec.Command(os.Args[0], "-test.run=^TestInspectWeights$")
		cmd.Env = append(os.Environ(), "GALLOP_TEST_INSPECT="+path, "GALLOP_RUNTIME="+t.TempDir())
		out, _ := cmd.CombinedOutput()
		return string(out), cmd.ProcessState.ExitCode()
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
		out, code := inspect(path)
		assert.Zero(t, code)
		assert.Contains(t, out, rows)
		assert.Contains(t, out, c.summary)

		data, err := os.ReadFile(damaged)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(damaged, c.damage(data), 0o600))
		out, code = inspect(path)
		assert.Equal(t, 1, code)
		assert.Contains(t, out, damaged)
		assert.Contains(t, out, c.complaint)
	}
}
