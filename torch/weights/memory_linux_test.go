package weights_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func statusBytes(t *testing.T, field string) (kib float64) {
	_, rest, _ := strings.Cut(string(contentsOf(t, "/proc/self/status")), field+":")
	_, err := fmt.Sscan(rest, &kib)
	require.NoError(t, err)
	return kib * 1024
}

func TestPeakMemoryOfALoad(t *testing.T) {
	const floats = 16 << 20
	if path := os.Getenv("GALLOP_TEST_LOAD"); path != "" {
		torch.Ones([]int{1}) // loads the runtime
		before := statusBytes(t, "VmRSS")
		_, err := weights.Load(t.Context(), path)
		require.NoError(t, err)
		fmt.Println((statusBytes(t, "VmHWM") - before) / (4 * floats))
		return
	}
	dir := t.TempDir()
	torch.Scope(func() {
		large := torch.Ones([]int{floats / 2})
		tensors := dict{"large": large, "tied": large}
		for i := range 128 {
			tensors[fmt.Sprint(i)] = torch.Ones([]int{floats / 256})
		}
		require.NoError(t, weights.Save(t.Context(), dir+"/a.safetensors", tensors))
		require.NoError(t, weights.Save(t.Context(), dir+"/a.pt", tensors))
		require.NoError(t, weights.Save(t.Context(), dir+"/"+indexName, tensors, weights.ShardSize(20<<20)))
	})
	oracle.Run(t, `torch.save({"slice": torch.ones(2 * n)[n:].view(1024, -1).T}, dir + "/slice.pt")`, oracle.Vars{"n": floats, "dir": dir})
	for _, name := range []string{"a.safetensors", "a.pt", indexName, "slice.pt"} {
		cmd := exec.Command(os.Args[0], "-test.run=^TestPeakMemoryOfALoad$")
		cmd.Env = append(os.Environ(), "GALLOP_TEST_LOAD="+filepath.Join(dir, name))
		out, err := cmd.Output()
		require.NoError(t, err, "%s", out)
		var ratio float64
		_, err = fmt.Sscan(string(out), &ratio)
		require.NoError(t, err)
		t.Logf("%s: the peak grew by %.3f times the tensors' size", name, ratio)
		assert.True(t, 0.95 < ratio && ratio <= 1.2, "%s: %v", name, ratio)
	}
}
