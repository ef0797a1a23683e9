package ddp_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// restartJob is one way to train. Above two ranks, each may add in an order of its own.
type restartJob struct {
	*rank
	prefix string // of its files
	zeroes bool   // it zeroes gradients rather than dropping them, so a restart finds none
	model  *nn.Sequential
	opt    optim.Optimizer
}

func eachRestartJob(t *testing.T, f func(j *restartJob)) {
	for _, config := range []dist.Config{{}, {Backend: dist.Gloo}, {Backend: dist.Gloo, NoChecks: true}} {
		g, err := dist.Init(t.Context(), config)
		require.NoError(t, err)
		for _, kind := range []string{"ddp", "zeroing", "sharded"} {
			name := fmt.Sprint(kind, " ", config.Backend, " ", config.NoChecks)
			t.Run(name, func(t *testing.T) {
				j := &restartJob{rank: &rank{T: t, Group: g, sharded: kind == "sharded"}, prefix: filepath.Join(ranks.Dir(t), name), zeroes: kind == "zeroing"}
				torch.ManualSeed(0)
				j.model = nn.NewSequential(nn.NewLinear(4, 50), nn.NewBatchNorm(50), nn.NewLinear(50, 50), nn.NewLinear(50, 4))
				j.start(ddp.Config{BucketBytes: 700})
				j.opt = j.prepare(j.model)
				f(j)
			})
		}
		// A port of its own keeps the next group from finding this one's store.
		ports, err := dist.AllGatherValues(t.Context(), g, ranks.FreePort(t))
		require.NoError(t, err)
		t.Setenv("MASTER_PORT", strconv.Itoa(ports[0]))
		g.Close()
	}
}

func (j *restartJob) train(from, to int) {
	for step := from; step < to; step++ {
		for k := range 2 {
			require.NoError(j, j.strategy.Backward(j.Context(), lossOf(j.model, step, k, j.Rank()), k == 1))
		}
		if !j.zeroes {
			j.step(j.opt)
			continue
		}
		j.opt.Step()
		for _, p := range nn.Parameters(j.model) {
			p.Tensor.Grad().ZeroInPlace()
		}
	}
}

func (j *restartJob) save(when string) {
	state := j.state(j.opt)
	if j.Rank() == 0 {
		require.NoError(j, weights.Save(j.Context(), j.prefix+when+".model.safetensors", nn.StateDict(j.model)))
		require.NoError(j, weights.Save(j.Context(), j.prefix+when+".opt.safetensors", state.Tensors))
		require.NoError(j, os.WriteFile(j.prefix+when+".json", state.Values, 0o600))
	}
}

func (j *restartJob) read(prefix string) (map[string]*torch.Tensor, torch.State) {
	model, err := weights.Load(j.Context(), prefix+".model.safetensors")
	require.NoError(j, err)
	tensors, err := weights.Load(j.Context(), prefix+".opt.safetensors")
	require.NoError(j, err)
	values, err := os.ReadFile(prefix + ".json")
	require.NoError(j, err)
	return model, torch.State{Tensors: tensors, Values: values}
}

func (j *restartJob) load(prefix string) {
	model, state := j.read(prefix)
	require.NoError(j, nn.LoadStateDict(j.model, model))
	if j.sharded {
		require.NoError(j, j.shards().ReplaceState(j.Context(), j.opt, state))
	} else {
		require.NoError(j, j.opt.LoadState(state))
	}
}

func (j *restartJob) equals(prefix string) {
	model, want := j.read(prefix)
	oracle.EqualDicts(j, model, nn.StateDict(j.model))
	got := j.state(j.opt)
	if j.Rank() == 0 {
		oracle.EqualDicts(j, want.Tensors, got.Tensors)
		require.Equal(j, want.Values, got.Values)
	}
}

func TestRestart(t *testing.T) {
	ranks.Run(t, 3, func(t *testing.T) {
		eachRestartJob(t, func(j *restartJob) {
			j.train(0, 3)
			j.save("half")
			j.train(3, 6)
			j.save("end")
		})
	})
	ranks.Run(t, 3, func(t *testing.T) {
		eachRestartJob(t, func(j *restartJob) {
			j.load(j.prefix + "half")
			j.train(3, 6)
			j.equals(j.prefix + "end")
		})
	})
	// What three ranks saved, by either strategy, passes unchanged through two ranks of either.
	ranks.Run(t, 2, func(t *testing.T) {
		eachRestartJob(t, func(j *restartJob) {
			for _, kind := range []string{"ddp", "sharded"} {
				prefix := filepath.Join(ranks.Dir(t), kind+" gloo falseend")
				j.load(prefix)
				j.equals(prefix)
			}
		})
	})
}
