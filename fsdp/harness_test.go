package fsdp_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

const (
	tokens, width, headSize = 37, 48, 8
	length                  = 5
	samples                 = 12 // in an update, which 1, 2, 3 and 4 ranks can share in two batches or one
)

// net has what makes sharding hard: a weight that is tied across units, one that is used outside its layer,
// one with fewer rows than ranks, a frozen one in each block, one that nothing uses, and a block that runs twice.
type net struct {
	Gain   *torch.Tensor
	Embed  *nn.Embedding
	Blocks []*block
	Unused *nn.Linear
	Head   *nn.Linear
}

type block struct {
	nn.Hooks
	Norm               *nn.LayerNorm
	QKV, Out, Up, Down *nn.Linear
	Frozen             *nn.Linear
	Drop               *nn.Dropout
}

func newNet(dropout float64) *net {
	m := &net{
		Gain: nn.NewParameter(torch.Ones([]int{1, width})), Embed: nn.NewEmbedding(tokens, width),
		Unused: nn.NewLinear(3, 3), Head: nn.NewLinear(width, tokens, nn.WithBias(false)),
	}
	nn.InitNormal(m.Embed.Weight, 0, 0.1)
	m.Head.Weight = m.Embed.Weight
	for range 3 {
		b := &block{
			Norm: nn.NewLayerNorm(width), QKV: nn.NewLinear(width, 3*width), Out: nn.NewLinear(width, width),
			Up: nn.NewLinear(width, 70), Down: nn.NewLinear(70, width), Frozen: nn.NewLinear(width, width), Drop: nn.NewDropout(dropout),
		}
		nn.Freeze(b.Frozen)
		m.Blocks = append(m.Blocks, b)
	}
	return m
}

func (b *block) Forward(x *torch.Tensor) *torch.Tensor { return b.Run(x, b.forward) }

func (b *block) forward(x *torch.Tensor) *torch.Tensor {
	qkv := b.QKV.Forward(b.Norm.Forward(x)).View(x.Size(0), length, -1, headSize).Transpose(1, 2).Chunk(3, 1)
	x = x.Add(b.Out.Forward(nn.Attention(qkv[0], qkv[1], qkv[2]).Transpose(1, 2).Reshape(x.Size(0), length, -1)))
	return x.Add(b.Drop.Forward(b.Down.Forward(b.Drop.Forward(b.Up.Forward(b.Frozen.Forward(x)).Tanh()))))
}

func (m *net) lossThrough(rows *torch.Tensor, blocks ...int) *torch.Tensor {
	x := m.Embed.Forward(rows).Mul(m.Gain)
	for _, i := range blocks {
		x = m.Blocks[i].Forward(x)
	}
	return nn.CrossEntropy(m.Head.Forward(x).Reshape(-1, tokens), rows.Reshape(-1).AddScalar(3).RemainderScalar(tokens))
}

func (m *net) loss(rows *torch.Tensor) *torch.Tensor { return m.lossThrough(rows, 0, 1, 2, 0) }

// rowsOf returns all ranks' samples for an update.
func rowsOf(update int) *torch.Tensor {
	return torch.Randint(tokens, []int{samples, length}, torch.Int64, torch.NewGenerator(torch.CPU, uint64(update)))
}

// inPyTorch trains the same model in one process.
func inPyTorch(t *testing.T, updates int) *oracle.Session {
	t.Helper()
	var rows []*torch.Tensor
	for update := range updates {
		rows = append(rows, rowsOf(update))
	}
	return oracle.Run(t, `
		class Block(nn.Module):
			def __init__(s):
				super().__init__()
				s.norm, s.qkv, s.out = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)
				s.up, s.down, s.frozen = nn.Linear(48, 70), nn.Linear(70, 48), nn.Linear(48, 48).requires_grad_(False)
			def forward(s, x):
				q, k, v = s.qkv(s.norm(x)).view(len(x), 5, -1, 8).transpose(1, 2).chunk(3, 1)
				x = x + s.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), 5, -1))
				return x + s.down(s.up(s.frozen(x)).tanh())
		torch.manual_seed(42)
		m = nn.Module()
		m.gain, m.embed = nn.Parameter(torch.ones(1, 48)), nn.Embedding(37, 48)
		m.unused, m.head = nn.Linear(3, 3), nn.Linear(48, 37, bias=False)
		nn.init.normal_(m.embed.weight, 0, 0.1)
		m.head.weight = m.embed.weight
		m.blocks = nn.ModuleList(Block() for _ in range(3))
		opt = torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
		losses, norms = [], []
		for r in rows:
			x = m.embed(r) * m.gain
			for i in (0, 1, 2, 0):
				x = m.blocks[i](x)
			loss = F.cross_entropy(m.head(x).flatten(0, 1), (r.flatten() + 3) % 37)
			opt.zero_grad()
			loss.backward()
			norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.5).item())
			losses.append(loss.item())
			opt.step()`, oracle.Vars{"rows": torch.Stack(rows, 0)})
}

// setup is one way to divide the work.
type setup struct {
	strategy  string // ddp, sharded or fsdp
	mesh      gallop.Mesh
	config    fsdp.Config
	precision amp.Precision
	dropout   float64
	recompute bool
	eager     bool // built without nn.Defer
	onGPU     bool
}

func (s setup) String() string {
	return fmt.Sprintf("%s_%d,%d,%d_%v_%v_recompute=%t_eager=%t", s.strategy, s.mesh.Replicate, s.mesh.Shard, s.mesh.Tensor, s.config, s.precision, s.recompute, s.eager)
}

// rank is one rank of one run.
type rank struct {
	*testing.T
	*gallop.Accelerator
	setup
	ctx   context.Context
	log   *bytes.Buffer // of warnings
	model *net
	opt   *optim.Standard
}

// try runs a body that has no model yet.
func (s setup) try(t *testing.T, body func(r *rank) error) error {
	config := gallop.Config{Mesh: s.mesh, Precision: s.precision, Scaler: amp.ScalerConfig{InitialScale: 256}}
	if !s.onGPU {
		config.Device = new(torch.CPU)
	}
	config.Strategy = map[string]gallop.Strategy{
		"ddp": ddp.NewStrategy(ddp.Config{FindUnused: true}), "sharded": ddp.NewShardedStrategy(ddp.Config{FindUnused: true}), "fsdp": fsdp.NewStrategy(s.config),
	}[s.strategy]
	log := &bytes.Buffer{}
	config.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	return gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
		return body(&rank{T: t, Accelerator: acc, setup: s, ctx: ctx, log: log})
	})
}

// run gives body a prepared net.
func (s setup) run(t *testing.T, body func(r *rank)) {
	t.Helper()
	require.NoError(t, s.try(t, func(r *rank) error {
		r.prepare()
		body(r)
		return r.Barrier(r.ctx)
	}))
}

func (r *rank) prepare() {
	if r.eager {
		r.model = newNet(r.dropout)
	} else {
		r.model = nn.Defer(func() *net { return newNet(r.dropout) })
	}
	r.ok(parallel.Split(r.Axes(), r.model,
		parallel.Column("blocks.*.qkv").Fused(3).InMultiplesOf(headSize), parallel.Row("blocks.*.out").InMultiplesOf(headSize),
		parallel.Column("blocks.*.up"), parallel.Row("blocks.*.down")))
	if r.recompute {
		nn.Recompute(r.model, "blocks.*")
	}
	r.opt = optim.NewAdamW(nn.Parameters(r.model), 0.01, optim.Eps(1e-3), optim.WeightDecay(0.1))
	r.ok(r.Prepare(r.ctx, r.model, r.opt))
}

func (r *rank) ok(err error) {
	r.Helper()
	require.NoError(r.T, err)
}

// mine returns this rank's samples for the next update.
func (r *rank) mine() *torch.Tensor {
	data := r.Axes().Data
	return rowsOf(r.Updates()).Chunk(data.Size(), 0)[data.Rank()].To(r.Device())
}

func countRows(rows *torch.Tensor) int { return rows.Size(0) }

func (r *rank) step(window []*torch.Tensor, options ...gallop.StepOption) gallop.StepResult {
	r.Helper()
	result, err := gallop.TrainStep(r.ctx, r.Accelerator, r.opt, window, r.model.loss, append(options, gallop.WeightBy(countRows))...)
	r.ok(err)
	return result
}

// trainTo accumulates two batches an update, and clips.
func (r *rank) trainTo(updates int) (losses, norms []float64) {
	r.Helper()
	for r.Updates() < updates {
		result := r.step(r.mine().Chunk(2, 0), gallop.ClipNorm(0.5))
		loss, err := r.Mean(r.ctx, result.Loss.Item(), 1)
		r.ok(err)
		losses = append(losses, loss)
		norms = append(norms, result.GradNorm.Item())
	}
	return losses, norms
}

// weights returns the whole model's, by way of a file in a folder that the ranks share.
func (r *rank) weights(dir string) map[string]*torch.Tensor {
	r.Helper()
	file := filepath.Join(dir, "weights.safetensors")
	r.ok(r.SaveModel(r.ctx, file, r.model))
	dict, err := weights.Load(r.ctx, file)
	r.ok(err)
	r.ok(r.Barrier(r.ctx))
	return dict
}

func (r *rank) checkpoints(location string, options ...checkpoint.Option) *gallop.Checkpoints {
	return r.Checkpoints(location, checkpoint.State{"model": r.model, "opt": r.opt}, options...)
}

func (r *rank) resume(ckpt *gallop.Checkpoints) {
	r.Helper()
	_, err := ckpt.Resume(r.ctx)
	r.ok(err)
}

var sharded = setup{strategy: "fsdp"}
