package dist_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// actAs gives this process one rank's environment.
func actAs(t *testing.T, rank, size, port int) {
	for name, value := range map[string]int{"RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port} {
		require.NoError(t, os.Setenv(name, fmt.Sprint(value)))
	}
}

// libtorch goes on trying after Init has given up, so these two run in processes of their own.
func TestATakenPortIsNamed(t *testing.T) { t.Parallel(); ranks.Run(t, 1, takenPort) }
func TestJoiningAloneEnds(t *testing.T)  { t.Parallel(); ranks.Run(t, 1, joinAlone) }

func takenPort(t *testing.T) {
	other, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer other.Close()
	port := other.Addr().(*net.TCPAddr).Port

	actAs(t, 0, 2, port)
	_, err = dist.Init(t.Context(), dist.Config{})
	assert.ErrorContains(t, err, fmt.Sprintf("port %d is taken", port))

	actAs(t, 1, 2, port)
	_, err = dist.Init(t.Context(), dist.Config{Timeout: 2 * time.Second})
	failsWith(t, err, dist.ErrTimeout, fmt.Sprintf(":%d does not answer as this job's store: the port is taken", port))
}

func joinAlone(t *testing.T) {
	for _, c := range []struct {
		rank   int
		config dist.Config
		want   string
	}{
		{0, dist.Config{}, "ranks 1 and 2 did not arrive"},
		{1, dist.Config{}, "rank 0 has not arrived.*nothing answers at 127.0.0.1"},
		{0, dist.Config{Backend: dist.Gloo, NoChecks: true}, "needs every rank to have arrived"},
	} {
		actAs(t, c.rank, 3, ranks.FreePort(t))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(200*time.Millisecond, cancel)
		failsWith(t, errorOf(dist.Init(ctx, c.config)), context.Canceled, "joining as rank . of 3: context canceled")

		c.config.Timeout = 2 * time.Second // the port is free again
		failsWith(t, errorOf(dist.Init(t.Context(), c.config)), dist.ErrTimeout, "timed out after 2s: .*"+c.want)
	}
}

func TestARankThatNeverArrivesIsNamedOnEveryRank(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 3, func(t *testing.T) {
		if ranks.Rank() != 1 {
			var log warnings
			_, err := dist.Init(t.Context(), dist.Config{Logger: log.logger()})
			failsWith(t, err, dist.ErrTimeout, "timed out after 4s: rank 1 did not arrive")
			assert.Regexp(t, "WARN .*to join: rank 1 did not arrive", log.String())
		}
	}, ranks.Env("GALLOP_TIMEOUT=4s"))
}

func TestARankThatDiesWhileJoiningIsNamed(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		var log warnings
		config := dist.Config{Logger: log.logger()}
		if ranks.Rank() == 1 {
			config.Timeout = 8 * time.Second
			go func() { // its first warning shows that it has reached the others
				assert.Eventually(t, func() bool { return log.String() != "" }, time.Minute, 20*time.Millisecond)
				signalSelf(syscall.SIGKILL)
			}()
		}
		failsWith(t, errorOf(dist.Init(t.Context(), config)), dist.ErrRankLost, "rank 1 died")
	}, ranks.Env("WORLD_SIZE=3"), ranks.Dies(1))
}

func TestRanksWithDifferentSettingsAreRefused(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		backend := []dist.Backend{dist.Auto, dist.Gloo}[ranks.Rank()]
		err := errorOf(dist.Init(t.Context(), dist.Config{Backend: backend}))
		failsWith(t, err, dist.ErrMismatch, "rank 0 has .*backend auto.* but rank 1 has .*backend gloo")
	})
}

func TestBadSettingsAreNamed(t *testing.T) {
	for name, value := range map[string]string{
		"GALLOP_BACKEND": "mpi", "GALLOP_CHECKS": "0", "GALLOP_PROTOCOL": "torch", "GALLOP_TIMEOUT": "30", "WORLD_SIZE": "two",
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, value)
			assert.ErrorContains(t, errorOf(dist.Init(t.Context(), dist.Config{})), fmt.Sprintf("%s=%q", name, value))
		})
	}
	assert.ErrorContains(t, errorOf(dist.Init(t.Context(), dist.Config{Timeout: -1})), "Config.Timeout")
	assert.ErrorContains(t, errorOf(dist.Init(t.Context(), dist.Config{Backend: "x"})), "Config.Backend")
	assert.ErrorContains(t, errorOf(dist.Init(t.Context(), dist.Config{Protocol: "x"})), "Config.Protocol")
	t.Setenv("GALLOP_CHECKS", "on")
	assert.ErrorContains(t, errorOf(dist.Init(t.Context(), dist.Config{Protocol: dist.PyTorchProtocol})), `Config.Protocol="pytorch" contradicts GALLOP_CHECKS=on`)
}

// Only Gallop's protocol can join twice, gather unequal shapes, and say which rank has left.
func TestGallopsProtocolCanBeChosenWithChecksOff(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		config := dist.Config{Backend: dist.Gloo, NoChecks: true, Protocol: dist.GallopProtocol}
		join(t, config).Close()
		g := join(t, config)
		all, err := g.AllGather(t.Context(), torch.Ones([]int{1 + g.Rank()}))
		require.NoError(t, err)
		assert.Equal(t, 2, all[1].Numel())
		if g.Rank() == 0 {
			failsWith(t, g.Barrier(t.Context()), dist.ErrRankLost, `rank 1 \(.*\) has closed the group`)
		}
	}, ranks.Env("GALLOP_PROTOCOL=pytorch"))
}

func TestLocalRanksAreWorkedOutWhereTheLauncherGivesNone(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		os.Unsetenv("LOCAL_RANK")
		os.Unsetenv("LOCAL_WORLD_SIZE")
		first, second := ranks.Group(t), ranks.Group(t) // a process may join twice
		first.Close()
		assert.Equal(t, []int{ranks.Rank(), 2}, []int{second.LocalRank(), second.LocalSize()})
		require.NoError(t, second.Barrier(t.Context()))
	}, ranks.Env("MASTER_ADDR=localhost"))
}

func TestASecondJoinWithChecksOffIsRefused(t *testing.T) {
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		config := dist.Config{Backend: dist.Gloo, NoChecks: true}
		g, err := dist.Init(t.Context(), config)
		require.NoError(t, err)
		require.NoError(t, g.Barrier(t.Context()))
		require.NoError(t, g.Close())
		assert.ErrorContains(t, errorOf(dist.Init(t.Context(), config)), "set another MASTER_PORT")
	})
}
