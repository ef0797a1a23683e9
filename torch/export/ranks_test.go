package export_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// trainee has a tie, a constant, tensors made on a device, a batch norm and a subclass of one. One process trains
// it for four updates on what the ranks will share.
const trainee = `
	from safetensors.torch import save_file
	class BatchNormAct(nn.BatchNorm1d):
		def forward(s, x):
			return super().forward(x).tanh()
	class Net(nn.Module):
		def __init__(s, dropout):
			super().__init__()
			s.embed, s.head, s.scale = nn.Embedding(11, 40), nn.Linear(40, 11, bias=False), torch.linspace(0.1, 0.2, 40)
			s.head.weight = s.embed.weight
			s.blocks = nn.ModuleList(
				nn.Sequential(norm(40), nn.Linear(40, 64), nn.GELU(), nn.Linear(64, 40), nn.Dropout(dropout))
				for norm in (nn.BatchNorm1d, BatchNormAct))
		def forward(s, ids):
			x = (s.embed(ids) + torch.arange(ids.size(1), device=ids.device)[:, None].cos()).flatten(0, 1)
			for block in s.blocks:
				x = x + block(x)
			return F.cross_entropy(s.head(x * s.scale), (ids.flatten() + 1) % 11)
	m, ids = Net(0), torch.randint(11, (4, 8, 5))
	save("plain", m, ids[0], shapes=[rows])
	save("core", m, ids[0], shapes=[rows], core=True)
	save("dropout", Net(0.2), ids[0], shapes=[rows])
	opt = torch.optim.AdamW(m.parameters(), 0.01, eps=1e-2)
	for batch in ids:
		opt.zero_grad()
		m(batch).backward()
		opt.step()
	save_file({"ids": ids}, folder / "ids.safetensors")
	save_file({k: t for k, t in m.state_dict().items() if k != "head.weight"}, folder / "trained.safetensors")`

type setup struct {
	archive, strategy string
	precision         amp.Precision
	tensor            int
	onGPU             bool
}

var strategies = []string{"ddp", "sharded", "fsdp"}

func exportTrainee(t *testing.T) (dir string) {
	dir = ranks.Dir(t)
	if !ranks.InRank() {
		inPython(t, dir, trainee)
	}
	return dir
}

// job is one rank of a run.
type job struct {
	*gallop.Accelerator
	t     *testing.T
	dir   string
	model *export.Model
	opt   optim.Optimizer
	ids   *torch.Tensor
}

func (s setup) config() gallop.Config {
	config := gallop.Config{Precision: s.precision, Mesh: gallop.Mesh{Tensor: s.tensor}, Scaler: amp.ScalerConfig{InitialScale: 16}}
	config.Strategy = map[string]gallop.Strategy{
		"ddp": ddp.NewStrategy(ddp.Config{}), "sharded": ddp.NewShardedStrategy(ddp.Config{}), "fsdp": fsdp.NewStrategy(fsdp.Config{}),
	}[s.strategy]
	if !s.onGPU {
		config.Device = new(torch.CPU)
	}
	return config
}

func (s setup) run(t *testing.T, dir string, body func(j job)) {
	t.Helper()
	require.NoError(t, gallop.Run(t.Context(), s.config(), func(ctx context.Context, acc *gallop.Accelerator) error {
		j := job{Accelerator: acc, t: t, dir: dir, model: load(t, filepath.Join(dir, s.archive+".pt2"), export.Deferred())}
		require.NoError(t, parallel.Split(acc.Axes(), j.model, parallel.Column("blocks.*.1"), parallel.Row("blocks.*.3")))
		nn.Recompute(j.model, "blocks.0")
		j.opt = optim.NewAdamW(nn.Parameters(j.model), 0.01, optim.Eps(1e-2))
		require.NoError(t, acc.Prepare(ctx, j.model, j.opt))
		j.ids = j.read("ids.safetensors")["ids"].To(acc.Device())
		body(j)
		return acc.Barrier(ctx)
	}), "%+v", s)
}

func (j job) read(name string) map[string]*torch.Tensor {
	tensors, err := weights.Load(j.t.Context(), filepath.Join(j.dir, name))
	require.NoError(j.t, err)
	return tensors
}

func (j job) trainTo(updates int) {
	for data := j.Axes().Data; j.Updates() < updates; {
		mine := j.ids.Select(0, j.Updates()).Chunk(data.Size(), 0)[data.Rank():][:1]
		_, err := gallop.TrainStep(j.t.Context(), j.Accelerator, j.opt, mine, func(ids *torch.Tensor) *torch.Tensor {
			return j.model.Forward(ids)[0].Tensor
		})
		require.NoError(j.t, err)
	}
}

func (j job) weights() map[string]*torch.Tensor {
	require.NoError(j.t, j.SaveModel(j.t.Context(), filepath.Join(j.dir, "saved.safetensors"), j.model))
	saved := j.read("saved.safetensors")
	delete(saved, "head.weight") // the tie
	require.NoError(j.t, j.Barrier(j.t.Context()))
	return saved
}

func (s setup) requireTrainsLikePyTorch(t *testing.T, dir string) {
	tolerance := map[amp.Precision]float64{amp.Float32: 2e-5, amp.BFloat16: 0.01, amp.Float16: 0.002, amp.Float8: 0.03}[s.precision]
	t.Run(fmt.Sprintf("%v", s), func(t *testing.T) {
		s.run(t, dir, func(j job) {
			j.trainTo(4)
			oracle.CloseDicts(t, j.read("trained.safetensors"), j.weights(), tolerance)
		})
	})
}

func TestSlowEveryStrategyAndPrecisionTrainsAsPyTorchDoes(t *testing.T) {
	dir := exportTrainee(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for _, strategy := range strategies {
			setup{archive: "core", strategy: strategy}.requireTrainsLikePyTorch(t, dir)
			for _, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float16, amp.Float8} {
				setup{archive: "plain", strategy: strategy, precision: precision}.requireTrainsLikePyTorch(t, dir)
			}
		}
		setup{archive: "plain", strategy: "ddp", tensor: 2}.requireTrainsLikePyTorch(t, dir)
	})
}

func TestResumeIsExact(t *testing.T) {
	dir := exportTrainee(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for _, strategy := range strategies {
			var results []map[string]*torch.Tensor
			for _, resumes := range []bool{false, true} {
				setup{archive: "dropout", strategy: strategy}.run(t, dir, func(j job) {
					ckpt := j.Checkpoints(filepath.Join(dir, strategy), checkpoint.State{"model": j.model, "opt": j.opt})
					found, err := ckpt.Resume(t.Context())
					require.NoError(t, err)
					require.Equal(t, resumes, found != nil)
					if !resumes {
						j.trainTo(2)
						require.NoError(t, ckpt.Save(t.Context()))
					}
					j.trainTo(4)
					results = append(results, j.weights())
				})
			}
			oracle.EqualDicts(t, results[0], results[1])
		}
	})
}

func TestPreparingNamesWhatWouldDifferAcrossRanks(t *testing.T) {
	dir := ranks.Dir(t)
	if !ranks.InRank() {
		inPython(t, dir, `
			class Functional(nn.Linear):
				def forward(s, x):
					return F.batch_norm(super().forward(x), None, None, training=True)
			for name in "01":
				save(name, nn.Sequential(Functional(64, 64)), torch.ones(2, 64))`)
	}
	ranks.Run(t, 2, func(t *testing.T) {
		prepare := func(strategy string, archive int) error {
			return gallop.Run(t.Context(), setup{strategy: strategy}.config(), func(ctx context.Context, acc *gallop.Accelerator) error {
				return acc.Prepare(ctx, load(t, filepath.Join(dir, fmt.Sprint(archive, ".pt2")), export.Deferred()))
			})
		}
		for _, strategy := range strategies {
			log := warnings(t)
			require.NoError(t, prepare(strategy, 0))
			if ranks.Rank() == 0 {
				assert.Regexp(t, "stays local.* first=0 count=1", log.String())
			}
		}
		assert.ErrorContains(t, prepare("fsdp", ranks.Rank()), "checksum")
	})
}

func TestGPUTrainsAsPyTorchDoes(t *testing.T) {
	for _, size := range []int{1, 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			gpu.Need(t, size)
			dir := exportTrainee(t)
			ranks.Run(t, size, func(t *testing.T) {
				for _, strategy := range strategies {
					setup{archive: "core", strategy: strategy, onGPU: true}.requireTrainsLikePyTorch(t, dir)
					setup{archive: "plain", strategy: strategy, precision: amp.BFloat16, onGPU: true}.requireTrainsLikePyTorch(t, dir)
				}
			})
		})
	}
}

func TestSimulatedStepsDoNotWaitForTheGPU(t *testing.T) {
	gpu.NeedSimulated(t, 1)
	setup{archive: "dropout", strategy: "ddp", onGPU: true}.run(t, exportTrainee(t), func(j job) {
		j.trainTo(1)
		gpu.RequireNoHostWait(t, func() { j.trainTo(4) })
	})
}
