package dist_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

func TestAPythonRankSharesTheJob(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		python int // either may serve the store
		config dist.Config
		env    []string
	}{
		{python: 0, config: dist.Config{Protocol: dist.PyTorchProtocol}},
		{python: 1, env: []string{"GALLOP_PROTOCOL=pytorch"}},
		{python: 0, env: []string{"GALLOP_BACKEND=gloo", "GALLOP_CHECKS=off"}},
	} {
		ranks.Run(t, 2, func(t *testing.T) { callsOfPeerScript(t, join(t, c.config)) }, ranks.Env(c.env...),
			ranks.Command(func(rank int, cmd *exec.Cmd) {
				if rank == c.python {
					cmd.Path = oracle.Python(t)
					cmd.Args = []string{cmd.Path, "testdata/peer.py"}
					cmd.Env = append(cmd.Env, "GLOO_SOCKET_IFNAME=lo")
				}
			}))
	}
}

func callsOfPeerScript(t *testing.T, g *dist.Group) {
	ctx := t.Context()
	me, other := g.Rank(), 1-g.Rank()
	of := func(rank int) *torch.Tensor { return torch.Arange(4, torch.Float32).AddScalar(10 * rank) }
	list := func(a, b int) []*torch.Tensor { return []*torch.Tensor{of(a), of(b)} }

	require.NoError(t, g.Barrier(ctx))

	x := of(me)
	require.NoError(t, g.AllReduce(ctx, x, dist.Sum))
	same(t, of(0).Add(of(1)), x)

	require.NoError(t, g.Reduce(ctx, of(me), dist.Max, other))
	require.NoError(t, g.Broadcast(ctx, of(me), me))

	parts, err := g.AllGather(ctx, of(me))
	require.NoError(t, err)
	sameLists(t, list(0, 1), parts)

	whole := torch.Empty([]int{8})
	require.NoError(t, g.AllGatherInto(ctx, whole, of(me)))
	same(t, torch.Cat(list(0, 1), 0), whole)

	parts, err = g.Gather(ctx, of(me), me)
	require.NoError(t, err)
	sameLists(t, list(0, 1), parts)

	require.NoError(t, g.Scatter(ctx, x, nil, other))
	same(t, of(5+me), x)

	require.NoError(t, g.ReduceScatter(ctx, x, whole, dist.Sum))
	same(t, of(me).MulScalar(2), x)

	parts, err = g.AllToAll(ctx, list(2*me, 2*me+1))
	require.NoError(t, err)
	sameLists(t, list(me, 2+me), parts)

	require.NoError(t, g.Recv(ctx, x, other))
	same(t, of(7), x)
	require.NoError(t, g.Send(ctx, of(8), other))

	pair, err := g.Subgroup(ctx, []int{0, 1})
	require.NoError(t, err)
	defer pair.Close()
	x = of(me)
	require.NoError(t, pair.AllReduce(ctx, x, dist.Product))
	same(t, of(0).Mul(of(1)), x)

	require.NoError(t, g.Barrier(ctx))
}

// The agent's store outlives an attempt, with the keys that it left.
func TestTorchrunRestartsTheJob(t *testing.T) {
	const variable = "GALLOP_TEST_UNDER_TORCHRUN"
	if dir := os.Getenv(variable); dir != "" {
		g := ranks.Group(t)
		attempt := os.Getenv("TORCHELASTIC_RESTART_COUNT")
		all, err := dist.AllGatherValues(t.Context(), g, os.Getenv("TORCHELASTIC_USE_AGENT_STORE"))
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(attempt, "-", g.Rank())), fmt.Append(nil, all), 0o600))
		require.NoError(t, g.Barrier(t.Context()))
		if attempt == "0" && g.Rank() == 1 {
			os.Exit(7)
		}
		return
	}
	t.Parallel()
	self, err := os.Executable()
	require.NoError(t, err)
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), oracle.Python(t), "-m", "torch.distributed.run", "--nproc-per-node=2",
		"--master-addr=127.0.0.1", fmt.Sprint("--master-port=", ranks.FreePort(t)), "--max-restarts=1",
		"--no-python", self, "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), variable+"="+dir, "GALLOP_TIMEOUT=1m", "TMPDIR="+t.TempDir())
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	for _, name := range []string{"0-0", "0-1", "1-0", "1-1"} {
		text, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		assert.Equal(t, "[True True]", string(text))
	}
}
