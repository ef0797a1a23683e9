package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestSeveralSchedulersOnOneOptimizer(t *testing.T) {
	type prepare = func(parts ...any)
	cosine, decay := optim.Cosine{Steps: 8}, optim.StepDecay{Every: 1, Gamma: 0.5}
	for name, c := range map[string]struct {
		// start prepares schedulers, between which it may make four updates.
		start     func(opt optim.Optimizer, prepare prepare, train func())
		inPyTorch string // the schedulers that then move, from a rate of 0.1
	}{
		"a new one replaces the old": {func(opt optim.Optimizer, prepare prepare, train func()) {
			prepare(optim.NewScheduler(opt, optim.Cosine{Steps: 4}))
			train()
			opt.Groups()[0].LR = 0.1
			prepare(optim.NewScheduler(opt, cosine))
		}, "[CosineAnnealingLR(opt, 8)]"},
		"two from the start": {func(opt optim.Optimizer, prepare prepare, _ func()) {
			prepare(optim.NewScheduler(opt, cosine))
			prepare(optim.NewScheduler(opt, decay))
		}, "[CosineAnnealingLR(opt, 8), StepLR(opt, 1, 0.5)]"},
		"the old one is passed again": {func(opt optim.Optimizer, prepare prepare, train func()) {
			old := optim.NewScheduler(opt, decay)
			prepare(old)
			train()
			opt.Groups()[0].LR = 0.1
			prepare(old, optim.NewScheduler(opt, cosine))
		}, "[StepLR(opt, 1, 0.5), CosineAnnealingLR(opt, 8)]"},
		"a plateau joins": {func(opt optim.Optimizer, prepare prepare, train func()) {
			prepare(optim.NewScheduler(opt, decay))
			train()
			opt.Groups()[0].LR = 0.1
			prepare(optim.NewScheduler(opt, optim.Plateau{}))
		}, "[StepLR(opt, 1, 0.5)]"},
		"one is moved on by hand before its first update": {func(opt optim.Optimizer, prepare prepare, train func()) {
			prepare(opt)
			train()
			opt.Groups()[0].LR = 0.2
			scheduler := optim.NewScheduler(opt, decay)
			prepare(scheduler)
			scheduler.Step()
		}, "[StepLR(opt, 1, 0.5)]"},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
				model := newLine(1)
				opt := optim.NewSGD(nn.Parameters(model), 0.1)
				require.NoError(t, acc.Prepare(ctx, model))
				var rates []float64
				train := func() {
					rates = nil
					for range 4 {
						rates = append(rates, opt.Groups()[0].LR)
						step(ctx, t, acc, opt, [][]float32{{1}}, model.loss)
					}
				}
				c.start(opt, func(parts ...any) { require.NoError(t, acc.Prepare(ctx, parts...)) }, train)
				train()
				oracle.Equal(t, oracle.Run(t, `
					from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
					opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
					schedulers, rates = `+c.inPyTorch+`, []
					for _ in range(4):
						rates.append(opt.param_groups[0]["lr"])
						opt.step()
						for scheduler in schedulers:
							scheduler.step()`, nil).Tensor("torch.tensor(rates, dtype=torch.float64)"), torch.FromSlice(rates))
			})
		})
	}
}
