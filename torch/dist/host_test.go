package dist_test

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// openFiles returns what this process has open, of the files whose names have a prefix.
func openFiles(t *testing.T, prefix string) (names []string) {
	links, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, link := range links {
		if name, _ := os.Readlink(link); strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names
}

// listening returns the addresses on which this process listens, in the kernel's hexadecimal.
func listening(t *testing.T) (addresses []string) {
	own := strings.Join(openFiles(t, "socket:"), "")
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile("/proc/self/net/" + table) // there may be no IPv6
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); f[3] == "0A" && strings.Contains(own, "["+f[9]+"]") {
				addresses = append(addresses, f[1])
			}
		}
	}
	return addresses
}

func segments(t *testing.T) (lines []string) {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "gallop") && strings.Contains(line, " rw-s ") {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestAGroupOfOneOpensNoSocket(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 1, func(t *testing.T) {
		g := ranks.Group(t)
		require.NoError(t, g.AllReduce(t.Context(), torch.Ones([]int{2}), dist.Sum))
		assert.Equal(t, "none", g.Transport())
		assert.Empty(t, openFiles(t, "socket:"))
	}, ranks.Env("RANK=", "WORLD_SIZE="))
}

func TestAOneHostJobListensOnLoopbackOnly(t *testing.T) {
	t.Parallel()
	host, err := os.Hostname()
	require.NoError(t, err)
	ranks.Run(t, 2, func(t *testing.T) {
		done := make(chan *dist.Group, 1)
		onlyLoopback := func() {
			for _, address := range listening(t) {
				assert.Regexp(t, "^0100007F:", address)
			}
		}
		start := func() {
			g, err := dist.Init(t.Context(), dist.Config{})
			assert.NoError(t, err)
			done <- g
		}
		if ranks.Rank() == 0 { // the store and the monitor, while rank 1 is awaited
			go start()
			require.Eventually(t, func() bool { return len(listening(t)) == 2 }, time.Minute, 10*time.Millisecond)
			onlyLoopback()
		}
		meet(t, "listening", 2)
		if ranks.Rank() == 1 {
			start()
		}
		g := <-done
		defer g.Close()
		assert.NotEmpty(t, listening(t))
		onlyLoopback()
	}, ranks.Env("MASTER_ADDR="+host))
}

func TestSharedMemoryHasNoNameAndCloseReleasesEverything(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		// Package signal starts one goroutine for the life of the process, which is no group's to release.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGUSR2)
		goroutines := runtime.NumGoroutine()
		g := ranks.Group(t)
		wait(t, g.BarrierAsync(t.Context()))
		require.Len(t, segments(t), 1)
		assert.Regexp(t, `/memfd:gallop-\w+ \(deleted\)`, segments(t)[0])
		assert.Empty(t, openFiles(t, "/memfd:"), "with no descriptor, nobody else can open it")

		require.NoError(t, g.Close())
		require.NoError(t, g.Close())
		assert.Empty(t, segments(t))
		assert.Empty(t, openFiles(t, "socket:"))
		for deadline := time.Now().Add(time.Minute); runtime.NumGoroutine() > goroutines; time.Sleep(10 * time.Millisecond) {
			require.True(t, time.Now().Before(deadline), "goroutines are left")
		}
		failsWith(t, g.Barrier(t.Context()), dist.ErrClosed, "^dist: Barrier: the group is closed$")
	})
}

func TestTooLittleSharedMemoryIsReportedAndGlooUsed(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 16, Max: 1 << 16}))
		var log warnings
		g := join(t, dist.Config{Logger: log.logger()})
		assert.Equal(t, "gloo", g.Transport())
		if g.Rank() == 0 {
			assert.Regexp(t, `WARN .*using gloo.*no room for \d+ KiB`, log.String())
		}
		x := torch.Ones([]int{1 << 16})
		require.NoError(t, g.AllReduce(t.Context(), x, dist.Sum))
		assert.Equal(t, 2.0, x.Min().Item())
	})
}

// Sums of random numbers depend on their order, which the conformance suite's do not.
func TestSharedMemorySumsInRankOrder(t *testing.T) {
	t.Parallel()
	for _, size := range []int{2, 3} {
		ranks.Run(t, size, func(t *testing.T) {
			groups := []*dist.Group{ranks.Group(t)}
			if size == 2 { // where gloo has only one order too
				groups = append(groups, join(t, dist.Config{Backend: dist.Gloo}))
			}
			for _, dtype := range []torch.DType{torch.Float32, torch.Float64, torch.BFloat16, torch.Float16} {
				for _, n := range []int{1000, 150_001} {
					of := func(rank int) *torch.Tensor {
						return torch.Randn([]int{n}, torch.NewGenerator(torch.CPU, uint64(rank))).To(dtype)
					}
					want := of(0)
					for rank := 1; rank < size; rank++ {
						want = want.Add(of(rank))
					}
					for _, g := range groups {
						x := of(g.Rank())
						require.NoError(t, g.AllReduce(t.Context(), x, dist.Sum))
						same(t, want, x, fmt.Sprint(g.Transport(), dtype, n))
					}
				}
			}
		})
	}
}
