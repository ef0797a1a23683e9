package dist_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch/dist"
)

// A write to a rank that has just died raises this signal, at a moment that a test cannot choose.
func TestABrokenPipeOnGloosThreadsEndsNoRank(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		g, err := dist.Init(t.Context(), dist.Config{Backend: dist.Gloo})
		require.NoError(t, err)
		defer g.Close()
		require.NoError(t, g.Barrier(t.Context()))

		threads, err := os.ReadDir("/proc/self/task")
		require.NoError(t, err)
		signalled := 0
		for _, thread := range threads {
			name, _ := os.ReadFile(filepath.Join("/proc/self/task", thread.Name(), "comm"))
			id, _ := strconv.Atoi(thread.Name())
			if strings.Contains(string(name), "gloo") {
				require.NoError(t, syscall.Tgkill(os.Getpid(), id, syscall.SIGPIPE))
				signalled++
			}
		}
		require.Positive(t, signalled)
		require.NoError(t, g.Barrier(t.Context()))
	})
}
