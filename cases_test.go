package gallop_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// program is a user's program, and how it must end. A table of them shares two processes.
type program struct {
	name   string
	config gallop.Config
	train  func(r *trial) error
	// wrap, which may be nil, makes the strategy from one of package ddp's.
	wrap func(gallop.Strategy) gallop.Strategy

	want        ending
	whenSharded *ending // if that differs
	whenFSDP    *ending // if that differs from both
	notSharded  bool    // it is for DDP alone
}

// ending is what every rank's error and rank 0's warnings contain. Where one is empty, there is none.
type ending struct{ err, warning string }

func refused(text string) ending { return ending{err: text} }
func warned(text string) ending  { return ending{warning: text} }

// trial is one rank of one run of a program.
type trial struct {
	*testing.T
	*gallop.Accelerator
	ctx     context.Context
	dir     string
	sharded bool
}

// runPrograms runs each under DDP, the sharded strategy and any others that are named.
func runPrograms(t *testing.T, programs []program, others ...string) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for i, p := range programs {
			for _, strategy := range append([]string{"ddp", "sharded"}, others...) {
				if strategy == "ddp" || !p.notSharded {
					t.Run(p.name+"/"+strategy, func(t *testing.T) { p.run(t, filepath.Join(dir, fmt.Sprint(i, strategy)), strategy) })
				}
			}
		}
	})
}

func (p program) run(t *testing.T, dir, strategy string) {
	sharded := strategy != "ddp"
	var log bytes.Buffer
	config, want := p.config, p.want
	config.Device = new(torch.CPU)
	config.Logger = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	config.Strategy = ddp.NewStrategy(ddp.Config{})
	if sharded {
		config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
	}
	if sharded && p.whenSharded != nil {
		want = *p.whenSharded
	}
	if strategy == "fsdp" {
		config.Strategy = fsdp.NewStrategy(fsdp.Config{})
		want = *cmp.Or(p.whenFSDP, &want)
	}
	if p.wrap != nil {
		config.Strategy = p.wrap(config.Strategy)
	}
	err := gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
		return p.train(&trial{t, acc, ctx, dir, sharded})
	})
	if want.err == "" {
		assert.NoError(t, err)
	} else {
		assert.ErrorContains(t, err, want.err)
	}
	switch {
	case ranks.Rank() != 0:
	case want.warning != "":
		assert.Contains(t, log.String(), want.warning)
	case want.err == "":
		assert.Empty(t, log.String())
	}
}

// check makes an error the one that Run returns.
func (r *trial) check(err error) {
	if err != nil {
		native.Fail("%w", err)
	}
}

func (r *trial) prepare(parts ...any) { r.check(r.Prepare(r.ctx, parts...)) }

// line returns a model of one weight, which its optimizer lowers by the gradient.
func (r *trial) line() (*line, *optim.Standard) {
	model := newLine(1)
	opt := optim.NewSGD(nn.Parameters(model), 1)
	r.prepare(model, opt)
	return model, opt
}

// mine is a gradient of 2 on rank 0 and of 4 on rank 1.
func (r *trial) mine() []float32 { return []float32{float32(2 + 2*r.Rank())} }

func (r *trial) update(opt optim.Optimizer, loss func([]float32) *torch.Tensor, options ...gallop.StepOption) gallop.StepResult {
	result, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, [][]float32{r.mine()}, loss, options...)
	r.check(err)
	return result
}

func (r *trial) updates(count int, opt optim.Optimizer, loss func([]float32) *torch.Tensor) {
	for range count {
		r.update(opt, loss)
	}
}

func (r *trial) backward(loss *torch.Tensor) { r.check(r.Backward(r.ctx, loss)) }

func (r *trial) stepAndUpdate(opt optim.Optimizer) {
	_, err := r.Step(r.ctx, opt)
	r.check(err)
	r.check(r.Update())
}

func (r *trial) loader(rows int, config data.Config) *data.Loader[*torch.Tensor] {
	return gallop.PrepareLoader(r.Accelerator, data.FromTensors(torch.Ones([]int{rows, 1})), config)
}

func (r *trial) epoch(loader *data.Loader[*torch.Tensor], model *line, opt optim.Optimizer) {
	for window, err := range loader.Windows(r.ctx, 1) {
		r.check(err)
		_, err = gallop.TrainStep(r.ctx, r.Accelerator, opt, window, model.meanLoss)
		r.check(err)
	}
}

func (m *line) meanLoss(x *torch.Tensor) *torch.Tensor { return m.W.Mul(x).Mean() }

// is requires a weight of one element.
func (r *trial) is(want float64, weight *torch.Tensor) {
	r.Helper()
	require.InDelta(r, want, weight.Item(), 1e-5)
}

func fill(weight *torch.Tensor, value float64) {
	torch.NoGrad(func() { weight.FillScalarInPlace(value) })
}
