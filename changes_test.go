package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// growing is a model whose parts each get the gradient that a batch names.
type growing struct{ Body, Head, Adapter *line }

func (m *growing) loss(gradient []float32) *torch.Tensor {
	loss := m.Body.loss(gradient).Add(m.Head.loss(gradient))
	if m.Adapter != nil {
		loss = loss.Add(m.Adapter.loss(gradient))
	}
	return loss
}

// grown has had one update, which leaves its weights at -3.
func grown(r *trial) (*growing, *optim.Standard) {
	model := &growing{Body: newLine(1), Head: newLine(1)}
	opt := optim.NewSGD(nn.Parameters(model), 1)
	r.prepare(model, opt)
	r.update(opt, model.loss)
	return model, opt
}

// ownLine starts at 0 on rank 0 alone, as layers that draw from each rank's own stream differ.
func ownLine(r *trial) *line {
	part := newLine(1)
	fill(part.W, float64(r.Rank()))
	return part
}

func TestChangingAPreparedModel(t *testing.T) {
	adapterOf := func(model *growing) []torch.NamedTensor {
		return optim.Prefixed("adapter", nn.Parameters(model.Adapter))
	}
	// adapting adds an adapter, which train must update once along with the rest.
	adapting := func(train func(*trial, *growing, *optim.Standard)) func(*trial) error {
		return func(r *trial) error {
			model, opt := grown(r)
			model.Adapter = ownLine(r)
			train(r, model, opt)
			r.is(-3, model.Adapter.W)
			r.is(-6, model.Body.W)
			return r.Checkpoints(r.dir, checkpoint.State{"model": model, "opt": opt}).Save(r.ctx)
		}
	}
	both := func(r *trial, model *growing, first, second optim.Optimizer) {
		r.ZeroGrad(first)
		r.backward(model.loss(r.mine()))
		must(r.Step(r.ctx, first))(r.T)
		r.stepAndUpdate(second)
	}
	runPrograms(t, []program{
		{name: "an adapter and a new optimizer for all", train: adapting(func(r *trial, model *growing, _ *optim.Standard) {
			opt := optim.NewSGD(nn.Parameters(model), 1)
			r.prepare(model, opt)
			r.update(opt, model.loss)
		})},
		{name: "an adapter and just its optimizer", train: adapting(func(r *trial, model *growing, old *optim.Standard) {
			opt := optim.NewSGD(adapterOf(model), 1)
			r.prepare(opt)
			both(r, model, old, opt)
		})},
		{name: "an adapter that is prepared by itself", train: adapting(func(r *trial, model *growing, old *optim.Standard) {
			opt := optim.NewSGD(adapterOf(model), 1)
			r.prepare(model.Adapter, opt)
			r.prepare(model)
			both(r, model, old, opt)
		})},
		{name: "AddGroup", train: adapting(func(r *trial, model *growing, opt *optim.Standard) {
			opt.AddGroup(adapterOf(model), 1)
			r.update(opt, model.loss)
		})},
		{name: "AddGroup and a save", train: adapting(func(r *trial, model *growing, opt *optim.Standard) {
			opt.AddGroup(adapterOf(model), 1)
			r.check(r.Checkpoints(r.dir+"-early", checkpoint.State{"model": model, "opt": opt}).Save(r.ctx))
			r.update(opt, model.loss)
		})},
		{
			name: "AddGroup in a loop of one's own", want: warned("only after its first forward pass"),
			train: adapting(func(r *trial, model *growing, opt *optim.Standard) {
				opt.AddGroup(adapterOf(model), 1)
				r.ZeroGrad(opt)
				r.check(r.NoSync(func() error { return r.Backward(r.ctx, model.Adapter.loss(r.mine())) }))
				r.backward(model.Body.loss(r.mine()).Add(model.Head.loss(r.mine())))
				r.stepAndUpdate(opt)
			}),
		},
		{name: "AddGroup of what no model has", want: refused("x.w is in no prepared model"), train: func(r *trial) error {
			model, opt := grown(r)
			opt.AddGroup(optim.Prefixed("x", nn.Parameters(newLine(1))), 1)
			r.update(opt, model.loss)
			return nil
		}},
		{name: "a new head and optimizer", train: func(r *trial) error {
			model, old := grown(r)
			model.Head = ownLine(r)
			opt := optim.NewSGD(nn.Parameters(model), 1)
			r.prepare(model, opt)
			r.updates(2, opt, model.loss)
			r.is(-6, model.Head.W)
			r.is(-9, model.Body.W)
			if r.sharded {
				_, err := r.Step(r.ctx, old)
				require.ErrorContains(r, err, "a later optimizer has taken over")
			}
			return nil
		}},
		{name: "a new head in the old optimizer", train: func(r *trial) error {
			model, opt := grown(r)
			old := model.Head
			model.Head = ownLine(r)
			opt.AddGroup(optim.Prefixed("new", nn.Parameters(model.Head)), 1)
			r.updates(2, opt, model.loss)
			r.is(-6, model.Head.W)
			r.is(-9, model.Body.W)
			r.is(-3, old.W)
			return nil
		}},
		{name: "a backbone that is unfrozen", train: func(r *trial) error { return trainHeadThenBackbone(r, false) }},
		{name: "a backbone whose group comes then", train: func(r *trial) error { return trainHeadThenBackbone(r, true) }},
	})
}

// trainHeadThenBackbone compares with one PyTorch process with both batches.
func trainHeadThenBackbone(r *trial, addGroup bool) error {
	backbone, head := nn.NewSequential(nn.NewLinear(4, 5, nn.WithBias(false)), nn.NewBatchNorm(5)), nn.NewLinear(5, 1)
	model := nn.NewSequential(backbone, head)
	first, x := nn.StateDict(nn.Clone(model)), torch.Randn([]int{2, 6, 4})
	nn.Freeze(backbone)
	opt := optim.NewAdamW(nn.Parameters(model), 0.01)
	if addGroup {
		opt = optim.NewAdamW(nn.Parameters(head), 0.01)
	}
	r.prepare(model, opt)
	loss := func([]float32) *torch.Tensor { return model.Forward(x.Select(0, r.Rank())).Exp().Mean() }
	r.updates(2, opt, loss)
	nn.Unfreeze(backbone)
	if addGroup {
		opt.AddGroup(nn.Parameters(backbone), 0.01)
	}
	r.updates(2, opt, loss)
	if r.IsMain() {
		oracle.CloseDicts(r.T, oracle.Run(r.T, `
			m = nn.Sequential(nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5)), nn.Linear(5, 1))
			m.load_state_dict(first)
			opt = torch.optim.AdamW(m.parameters(), 0.01)
			for step in range(4):
				m[0].requires_grad_(step >= 2)
				opt.zero_grad()
				m(x.flatten(0, 1)).exp().mean().backward()
				opt.step()`, oracle.Vars{"first": first, "x": x}).Dict("m.state_dict()"), nn.StateDict(model), 1e-5)
	}
	return r.Synchronize(r.ctx)
}

func TestOneRankMayTrainATensorOfNoModel(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, extra := newLine(1), newLine(1)
		opt := optim.NewSGD(nn.Parameters(model), 1)
		require.NoError(t, acc.Prepare(ctx, model, opt))
		opt.AddGroup(optim.Prefixed("extra", nn.Parameters(extra)), 1)
		require.NoError(t, acc.Prepare(ctx, opt))
		step(ctx, t, acc, opt, [][]float32{{2}}, extra.loss)
		require.Equal(t, []float64{-2}, extra.weights())
	})
}
