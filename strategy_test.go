package gallop_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// A slip in a method's signature would silently turn it off.
var _ interface {
	gallop.Strategy
	gallop.OptimizerPreparer
	gallop.Stepper
	gallop.GradZeroer
	gallop.GradientSharder
	gallop.StateExtractor
} = (*ddp.ShardedStrategy)(nil)

// spy implements every optional interface, and notes each call.
type spy struct {
	can     gallop.Capabilities
	missing error
	group   *dist.Group
	calls   []string
}

func (s *spy) note(call string) error { s.calls = append(s.calls, call); return nil }

func (s *spy) CheckAvailable(torch.Device) error                       { return s.missing }
func (s *spy) Capabilities() gallop.Capabilities                       { return s.can }
func (s *spy) Start(_ context.Context, g *dist.Group) error            { s.group = g; return s.note("start") }
func (s *spy) Close() error                                            { return s.note("close") }
func (s *spy) PlaceModel(any, torch.Device) error                      { return s.note("place") }
func (s *spy) PrepareModel(context.Context, any) error                 { return s.note("model") }
func (s *spy) PrepareForInference(context.Context, any) error          { return s.note("inference") }
func (s *spy) PrepareOptimizer(context.Context, optim.Optimizer) error { return s.note("optimizer") }
func (s *spy) ObserveBatchSize(size int)                               { _ = s.note(fmt.Sprint("batch ", size)) }
func (s *spy) ZeroGrad(opt optim.Optimizer)                            { optim.ZeroGrad(opt); _ = s.note("zero") }

func (s *spy) Backward(_ context.Context, loss *torch.Tensor, sync bool) error {
	loss.Backward()
	return s.note(fmt.Sprint("backward ", sync))
}

func (s *spy) Step(_ context.Context, _ optim.Optimizer, update func()) error {
	update()
	return s.note("step")
}

func (s *spy) ChangeModel(_ context.Context, _ any, change func()) error {
	change()
	return s.note("change")
}

func (s *spy) SyncState(context.Context, any) func(context.Context) error {
	_ = s.note("sync")
	return func(context.Context) error { return s.note("wait") }
}

func (s *spy) ExtractState(_ context.Context, opt optim.Optimizer) (torch.State, error) {
	_ = s.note("extract")
	return opt.State()
}

func (s *spy) ReplaceState(_ context.Context, opt optim.Optimizer, state torch.State) error {
	return errors.Join(s.note("replace"), opt.LoadState(state))
}

func (s *spy) OpenCheckpoints(ctx context.Context, location string, options ...checkpoint.Option) (gallop.CheckpointStore, error) {
	_ = s.note("open")
	return checkpoint.Open(ctx, s.group, location, options...)
}

type embedding struct{ gallop.Strategy }

// delegating names the strategy that it wraps, since it embeds another.
type delegating struct {
	gallop.Strategy
	inner gallop.Strategy
}

func (d *delegating) Unwrap() gallop.Strategy { return d.inner }

var wrappings = map[string]func(gallop.Strategy) gallop.Strategy{
	"bare":      func(s gallop.Strategy) gallop.Strategy { return s },
	"embedded":  func(s gallop.Strategy) gallop.Strategy { return struct{ gallop.Strategy }{s} },
	"promoted":  func(s gallop.Strategy) gallop.Strategy { return &struct{ *embedding }{&embedding{s}} },
	"unwrapped": func(s gallop.Strategy) gallop.Strategy { return &delegating{&delegating{Strategy: s}, embedding{s}} },
}

func TestAUsersStrategyIsAskedForEverything(t *testing.T) {
	for name, wrap := range wrappings {
		t.Run(name, func(t *testing.T) { askForEverything(t, wrap) })
	}
}

func askForEverything(t *testing.T, wrap func(gallop.Strategy) gallop.Strategy) {
	s := &spy{}
	run(t, gallop.Config{Strategy: wrap(s)}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		teacher := nn.NewDropout(0.5)
		require.NoError(t, acc.PrepareForInference(ctx, teacher))
		require.False(t, teacher.Training())
		gallop.PrepareLoader(acc, data.FromTensors(torch.Ones([]int{8})), data.Config{BatchSize: 4})
		step(ctx, t, acc, opt, [][]float32{{1}, {3}}, model.loss)
		require.Equal(t, []float64{-2}, model.weights())
		require.NoError(t, acc.SyncState(ctx, model, opt))
		ckpt := acc.Checkpoints(t.TempDir(), checkpoint.State{"model": model, "opt": opt})
		require.NoError(t, ckpt.Save(ctx))
		must(ckpt.Resume(ctx))(t)
	})
	require.Equal(t, []string{
		"start", "place", "model", "optimizer", "place", "inference", "batch 4", "zero", "backward false", "backward true", "step",
		"sync", "sync", "wait", "wait", "open", "extract", "change", "extract", "replace", "close",
	}, s.calls)
}

// countingSteps has one ability of its own, which it passes on.
type countingSteps struct {
	gallop.Strategy
	steps int
}

func (c *countingSteps) Step(ctx context.Context, opt optim.Optimizer, update func()) error {
	c.steps++
	inner, _ := gallop.StrategyAs[gallop.Stepper](c.Strategy)
	return inner.Step(ctx, opt, update)
}

func TestAWrappedShardedStrategyTrains(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		counter := &countingSteps{Strategy: embedding{ddp.NewShardedStrategy(ddp.Config{})}}
		run(t, gallop.Config{Strategy: struct{ gallop.Strategy }{counter}}, func(ctx context.Context, acc *gallop.Accelerator) {
			model, opt := prepareLine(ctx, t, acc, 2)
			gradient := []float32{2 + 2*float32(acc.Rank()), 4}
			for range 2 {
				require.Equal(t, 5.0, step(ctx, t, acc, opt, [][]float32{gradient}, model.loss, gallop.ClipNorm(10)).GradNorm.Item())
			}
			require.Equal(t, []float64{-6, -8}, model.weights())
			require.Equal(t, 2, counter.steps)
			require.NoError(t, acc.Barrier(ctx))
		})
	})
}

func TestWhereAChainOfStrategiesEnds(t *testing.T) {
	cycle := &delegating{}
	cycle.inner = cycle
	for name, s := range map[string]gallop.Strategy{
		"Unwrap gives nil": &delegating{Strategy: &spy{}},
		"nothing embedded": embedding{},
		"a nil pointer":    struct{ *embedding }{},
		"a cycle":          cycle,
		"no strategy":      nil,
	} {
		_, found := gallop.StrategyAs[gallop.Stepper](s)
		require.False(t, found, name)
	}
}

func TestWhatAStrategyCannotDoIsAnError(t *testing.T) {
	for want, s := range map[string]*spy{
		"not available: no TPU": {missing: errors.New("no TPU")},
		"cannot train in bf16":  {can: gallop.Capabilities{NoMixedPrecision: true}},
		"cannot accumulate":     {can: gallop.Capabilities{NoAccumulation: true}},
		"cannot clip":           {can: gallop.Capabilities{NoClipping: true}},
		`"late" to be prepared`: {can: gallop.Capabilities{PrepareBeforeLoad: true}},
	} {
		config := gallop.Config{Strategy: embedding{s}, Precision: amp.BFloat16, Device: new(torch.CPU)}
		require.ErrorContains(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
			model, opt := prepareLine(ctx, t, acc, 1)
			if _, err := gallop.TrainStep(ctx, acc, opt, [][]float32{{1}, {3}}, model.loss, gallop.ClipNorm(1)); err != nil {
				return err
			}
			_, err := acc.Checkpoints(t.TempDir(), checkpoint.State{"model": model, "late": newLine(1)}).Resume(ctx)
			return err
		}), want)
	}
}

func TestAModelParallelStrategy(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		run(t, gallop.Config{Strategy: &spy{can: gallop.Capabilities{ModelParallel: true}}}, func(ctx context.Context, acc *gallop.Accelerator) {
			require.Equal(t, 2, gallop.PrepareLoader(acc, data.FromTensors(torch.Ones([]int{8})), data.Config{BatchSize: 4}).Len())
			model, opt := prepareLine(ctx, t, acc, 1)
			mine := float32(3 + acc.Rank())
			require.Equal(t, 5.0, step(ctx, t, acc, opt, [][]float32{{mine}}, model.loss, gallop.ClipNorm(10)).GradNorm.Item())
			ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt})
			require.NoError(t, ckpt.Save(ctx))
			step(ctx, t, acc, opt, [][]float32{{mine}}, model.loss)
			must(ckpt.Resume(ctx))(t)
			require.Equal(t, []float64{-float64(mine)}, model.weights())
		})
	})
}
