package dist_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Unless a test sets a timeout it is 30 minutes, so a fault that goes unnoticed fails the test at
// the deadline of package ranks.

// onEachTransport runs f on shared memory and on gloo.
func onEachTransport(t *testing.T, f func(t *testing.T, backend dist.Backend)) {
	t.Parallel()
	for _, backend := range []dist.Backend{dist.Auto, dist.Gloo} {
		t.Run(string(backend), func(t *testing.T) {
			t.Parallel()
			f(t, backend)
		})
	}
}

// warnings collects what a group logs.
type warnings struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (w *warnings) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(p)
}

func (w *warnings) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.String()
}

func (w *warnings) logger() *slog.Logger { return slog.New(slog.NewTextHandler(w, nil)) }

func signalSelf(signal syscall.Signal) {
	_ = syscall.Kill(os.Getpid(), signal)
	time.Sleep(time.Hour)
}

// failsWith requires an error of one kind that matches a pattern.
func failsWith(t *testing.T, err, kind error, pattern string) {
	t.Helper()
	t.Log(err)
	require.ErrorIs(t, err, kind)
	assert.Regexp(t, pattern, err.Error())
}

// meet waits for all n ranks without using a group.
func meet(t *testing.T, name string, n int) {
	dir := ranks.Dir(t) + "/" + name
	require.NoError(t, os.MkdirAll(fmt.Sprint(dir, "/", ranks.Rank()), 0o700))
	require.Eventually(t, func() bool {
		entries, _ := os.ReadDir(dir)
		return len(entries) >= n
	}, 2*time.Minute, 20*time.Millisecond)
}

func TestAKilledRankIsNamed(t *testing.T) {
	onEachTransport(t, func(t *testing.T, backend dist.Backend) {
		for _, victim := range []int{0, 2} {
			ranks.Run(t, 3, func(t *testing.T) {
				g := join(t, dist.Config{Backend: backend})
				meet(t, fmt.Sprint("joined", victim), 3)
				if g.Rank() == victim { // most likely in the middle of a payload
					time.AfterFunc(200*time.Millisecond, func() { signalSelf(syscall.SIGKILL) })
				}
				x := torch.Zeros([]int{1 << 20})
				var err error
				for err == nil {
					err = g.AllReduce(t.Context(), x, dist.Sum)
				}
				pattern := fmt.Sprintf(`rank %d \(pid \d+ on .+\) died`, victim)
				failsWith(t, err, dist.ErrRankLost, "^dist: AllReduce: "+pattern)
				failsWith(t, g.Barrier(t.Context()), dist.ErrRankLost, "^dist: Barrier: "+pattern)
			}, ranks.Dies(victim))
		}
	})
}

func TestAStoppedRankIsWarnedOfAndThenNamed(t *testing.T) {
	onEachTransport(t, func(t *testing.T, backend dist.Backend) {
		victim := map[dist.Backend]int{dist.Auto: 0, dist.Gloo: 2}[backend]
		ranks.Run(t, 3, func(t *testing.T) {
			var log warnings
			g := join(t, dist.Config{Backend: backend, Timeout: 5 * time.Second, Logger: log.logger()})
			meet(t, "joined", 3)
			if g.Rank() == victim {
				signalSelf(syscall.SIGSTOP)
			}
			err := g.AllReduce(t.Context(), torch.Ones([]int{3}), dist.Sum)
			why := fmt.Sprintf("no answer from rank %d, stopped", victim)
			failsWith(t, err, dist.ErrTimeout, `AllReduce\(float32\[3\], sum\) timed out after 5s .*`+why)
			assert.Regexp(t, `WARN .*has waited .* in AllReduce.*`+why, log.String())
		}, ranks.Dies(victim))
	})
}

func TestTimeSpentSuspendedIsNotHeldAgainstOthers(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		const timeout = 5 * time.Second
		g := join(t, dist.Config{Timeout: timeout})
		pid, err := dist.BroadcastValue(t.Context(), g, os.Getpid(), 0)
		require.NoError(t, err)
		if g.Rank() == 1 { // rank 0 is in the barrier by now
			time.Sleep(300 * time.Millisecond)
			require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
			time.Sleep(timeout)
			require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
			time.Sleep(500 * time.Millisecond)
		}
		require.NoError(t, g.Barrier(t.Context()))
	})
}

func TestARankThatSkipsACallIsNamed(t *testing.T) {
	onEachTransport(t, func(t *testing.T, backend dist.Backend) {
		ranks.Run(t, 3, func(t *testing.T) {
			g := join(t, dist.Config{Backend: backend, Timeout: 4 * time.Second})
			const want = `Barrier\(\) timed out after 4s on rank [02]: no matching call from rank 1, still running`
			if g.Rank() != 1 {
				failsWith(t, g.Barrier(t.Context()), dist.ErrTimeout, want)
			}
			meet(t, "failed", 3)
			failsWith(t, g.Barrier(t.Context()), dist.ErrTimeout, want)
		})
	})
}

func TestADeadlockShowsWhatEachRankIsIn(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		g := join(t, dist.Config{Timeout: 4 * time.Second})
		err := g.Recv(t.Context(), torch.Ones([]int{2}), 1-g.Rank())
		failsWith(t, err, dist.ErrTimeout, `Recv\(float32\[2\], from .\) timed out .*; rank . is in Recv\(float32\[2\], from .\)`)
	})
}

func TestMismatchedCallsAreShownOnEveryRank(t *testing.T) {
	ones := func(dtype torch.DType, shape ...int) *torch.Tensor { return torch.Ones(shape, dtype) }
	type call func(context.Context, *dist.Group) error
	allReduce := func(dtype torch.DType, op dist.Op, shape ...int) call {
		return func(ctx context.Context, g *dist.Group) error { return g.AllReduce(ctx, ones(dtype, shape...), op) }
	}
	broadcast := func(root int) call {
		return func(ctx context.Context, g *dist.Group) error { return g.Broadcast(ctx, ones(torch.Float32, 3), root) }
	}
	usual := allReduce(torch.Float32, dist.Sum, 3)
	cases := []struct {
		others, last call
		want         string
	}{
		{usual, allReduce(torch.Float32, dist.Sum, 4), "rank 0 called AllReduce(float32[3], sum) but rank 2 called AllReduce(float32[4], sum)"},
		{usual, allReduce(torch.Float32, dist.Sum, 1<<20), "AllReduce(float32[3], sum) but rank 2 called AllReduce(float32[1048576], sum)"},
		{usual, allReduce(torch.Int32, dist.Sum, 3), "AllReduce(float32[3], sum) but rank 2 called AllReduce(int32[3], sum)"},
		{usual, allReduce(torch.Float32, dist.Max, 3), "AllReduce(float32[3], sum) but rank 2 called AllReduce(float32[3], max)"},
		{broadcast(0), broadcast(1), "Broadcast(float32[3], root 0) but rank 2 called Broadcast(float32[3], root 1)"},
		{
			func(ctx context.Context, g *dist.Group) error { return g.Barrier(ctx) },
			broadcast(0), "rank 0 called Barrier() but rank 2 called Broadcast(float32[3], root 0)",
		},
		{
			func(ctx context.Context, g *dist.Group) error { return errorOf(dist.AllGatherValues(ctx, g, 1)) },
			func(ctx context.Context, g *dist.Group) error { return errorOf(g.BarrierAsync(ctx).Wait(ctx)) },
			"AllGatherValues() but rank 2 called Barrier()",
		},
		{
			func(ctx context.Context, g *dist.Group) error { return g.Send(ctx, ones(torch.Float32, 9), 2) },
			func(ctx context.Context, g *dist.Group) error { return g.Recv(ctx, ones(torch.Float32, 3), 0) },
			"rank 0 called Send(float32[9], to 2) but rank 2 called Recv(float32[3], from 0)",
		},
		{
			func(ctx context.Context, g *dist.Group) error { return errorOf(g.Subgroup(ctx, []int{0, 1})) },
			func(ctx context.Context, g *dist.Group) error { return errorOf(g.Subgroup(ctx, []int{0, 2})) },
			"the list of ranks is [0 1] on rank 0 but [0 2] on rank 2",
		},
	}
	onEachTransport(t, func(t *testing.T, backend dist.Backend) {
		ranks.Run(t, 3, func(t *testing.T) {
			for i, c := range cases {
				g := join(t, dist.Config{Backend: backend})
				meet(t, fmt.Sprint(i), 3)
				call := c.others
				if g.Rank() == 2 {
					call = c.last
				}
				err := call(t.Context(), g)
				g.Close() // as a program would: the others must still learn why
				require.ErrorIs(t, err, dist.ErrMismatch, c.want)
				assert.ErrorContains(t, err, c.want)
			}
		})
	})
}

func errorOf(_ any, err error) error { return err }

func TestEndingAWaitEndsItOnEveryRank(t *testing.T) {
	const delay = 100 * time.Millisecond
	cause := errors.New("out of patience")
	cases := []struct {
		name        string
		end         func(*dist.Group, context.CancelCauseFunc)
		kind        error
		here, there string
	}{
		{
			"cancel", func(_ *dist.Group, cancel context.CancelCauseFunc) { cancel(cause) },
			context.Canceled, "context canceled: out of patience", `rank 1 \(.*\) gave up: context canceled: out of patience`,
		},
		{
			"abort", func(g *dist.Group, _ context.CancelCauseFunc) { g.Abort(cause) },
			cause, "out of patience", `rank 1 \(.*\) gave up: out of patience`,
		},
		{
			"close", func(g *dist.Group, _ context.CancelCauseFunc) { g.Close() },
			dist.ErrClosed, "the group is closed", `rank 1 \(.*\) has closed the group`,
		},
	}
	waits := map[int]func(context.Context, *dist.Group, *torch.Tensor) error{
		0: func(ctx context.Context, g *dist.Group, x *torch.Tensor) error { return g.AllReduce(ctx, x, dist.Sum) },
		1: func(ctx context.Context, g *dist.Group, x *torch.Tensor) error {
			g.BarrierAsync(context.Background())
			return errorOf(g.AllReduceAsync(context.Background(), x, dist.Sum).Wait(ctx))
		},
		2: func(ctx context.Context, g *dist.Group, x *torch.Tensor) error { return g.Recv(ctx, x, 0) },
		3: func(ctx context.Context, g *dist.Group, x *torch.Tensor) error { return g.Send(ctx, x, 0) },
	}
	onEachTransport(t, func(t *testing.T, backend dist.Backend) {
		ranks.Run(t, 2, func(t *testing.T) {
			for _, c := range cases {
				for i := range len(waits) {
					g := join(t, dist.Config{Backend: backend})
					meet(t, fmt.Sprint("joined", c.name, i), 2)
					if g.Rank() == 1 {
						ctx, cancel := context.WithCancelCause(t.Context())
						time.AfterFunc(delay, func() { c.end(g, cancel) })
						err := waits[i](ctx, g, torch.Ones([]int{3}))
						if ctx.Err() != nil { // it may have ended before the call began
							g.Abort(fmt.Errorf("%w: %w", context.Canceled, cause))
						}
						failsWith(t, err, c.kind, c.here)
						g.Close() // while rank 0 is silent
					}
					meet(t, fmt.Sprint("ended", c.name, i), 2)
					if g.Rank() == 0 {
						failsWith(t, g.Barrier(t.Context()), dist.ErrRankLost, c.there)
						g.Close()
					}
				}
			}
		})
	})
}

func TestAContextThatHasEndedLeavesTheGroupUsable(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		g := ranks.Group(t)
		ctx, cancel := context.WithCancel(t.Context())
		work := g.BarrierAsync(ctx)
		require.NoError(t, g.Barrier(ctx))
		cancel()
		require.NoError(t, errorOf(work.Wait(ctx)), "it had finished")
		failsWith(t, g.Barrier(ctx), context.Canceled, "^dist: Barrier: context canceled$")
		require.NoError(t, g.Barrier(t.Context()))
	})
}

func TestARankMayLeaveOnceItHasDoneItsPart(t *testing.T) {
	onEachTransport(t, func(t *testing.T, backend dist.Backend) {
		ranks.Run(t, 3, func(t *testing.T) {
			g := join(t, dist.Config{Backend: backend})
			pair, err := g.Subgroup(t.Context(), []int{1, 2})
			require.NoError(t, err)
			x := torch.Full([]int{1 << 20}, g.Rank()+1)
			require.NoError(t, g.Broadcast(t.Context(), x, 0))
			if g.Rank() == 0 {
				g.Close()
			}
			meet(t, "left", 3)
			if g.Rank() == 0 {
				return
			}
			defer pair.Close()
			if g.Rank() == 1 {
				require.NoError(t, g.Send(t.Context(), x.MulScalar(2), 2))
			} else {
				require.NoError(t, g.Recv(t.Context(), x, 1))
			}
			require.NoError(t, pair.AllReduce(t.Context(), x, dist.Sum))
			assert.Equal(t, 3.0, x.Max().Item())
			failsWith(t, g.Barrier(t.Context()), dist.ErrRankLost, `rank 0 \(.*\) has closed the group`)
		})
	})
}

func TestErrorsInASubgroupNameRanksOfTheJob(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 3, func(t *testing.T) {
		g := ranks.Group(t)
		pair, err := g.Subgroup(t.Context(), []int{1, 2})
		require.NoError(t, err)
		if pair != nil {
			defer pair.Close()
			err := pair.AllReduceFloats(t.Context(), make([]float64, g.Rank()), dist.Sum)
			failsWith(t, err, dist.ErrMismatch, `rank 1 called AllReduceFloats\(float64\[1\], sum\) but rank 2 called`)
		}
		require.NoError(t, g.Barrier(t.Context()), "the parent is unharmed")
	})
}

func TestADroppedGroupIsClosedByTheCollector(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		g, err := dist.Init(t.Context(), dist.Config{})
		require.NoError(t, err)
		if g.Rank() == 0 {
			failsWith(t, g.Barrier(t.Context()), dist.ErrRankLost, `rank 1 \(.*\) has closed the group`)
		} else {
			require.Eventually(t, func() bool {
				runtime.GC()
				return len(openFiles(t, "socket:")) == 0
			}, time.Minute, 50*time.Millisecond)
		}
	})
}
