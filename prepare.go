package gallop

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/float8"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Prepare readies models, optimizers and schedulers, in any order. A model gets
// [Accelerator.PrepareModel]. An optimizer's parameters must be those of prepared models. A scheduler
// is from then on stepped after each applied step of its optimizer, and must not be stepped by hand.
func (a *Accelerator) Prepare(ctx context.Context, parts ...any) error {
	var optimizers []optim.Optimizer
	for _, part := range parts {
		if v := reflect.ValueOf(part); v.Kind() != reflect.Pointer || v.IsNil() {
			return fmt.Errorf("Prepare takes pointers to models, optimizers and schedulers, not %T(%[1]v)", part)
		}
		switch part := part.(type) {
		case optim.Optimizer:
			optimizers = append(optimizers, part)
		case *optim.Scheduler:
			optimizers = append(optimizers, part.Optimizer())
			if !slices.Contains(a.schedulers, part) {
				a.schedulers = append(a.schedulers, part)
			}
		default:
			if err := a.PrepareModel(ctx, part); err != nil {
				return err
			}
		}
	}
	for _, opt := range optimizers {
		if err := attempt.Do(func() error { return a.prepareOptimizer(ctx, opt) }); err != nil {
			return fmt.Errorf("preparing the optimizer: %w", err)
		}
	}
	return nil
}

// PrepareModel moves a model to the device, gives it rank 0's weights, and makes
// [Accelerator.Backward] combine its gradients across ranks. It changes the model in place and wraps
// nothing. Preparing a model again does nothing.
func (a *Accelerator) PrepareModel(ctx context.Context, model any) error {
	err := attempt.Do(func() error {
		if len(nn.Parameters(model)) == 0 {
			return errors.New("it has no parameters (a loader comes from PrepareLoader)")
		}
		if slices.Contains(a.models, model) {
			return nil
		}
		if err := a.place(model); err != nil {
			return err
		}
		if err := a.strategy.PrepareModel(ctx, model); err != nil {
			return err
		}
		a.models = append(a.models, model)
		a.notePrepared(model)
		if !a.streamChosen && !a.sameRandomness && a.Rank() != 0 {
			rng.Seed(rng.Derive(a.seed, a.Rank(), 0))
		}
		a.streamChosen = true
		return nil
	})
	if err != nil {
		return fmt.Errorf("preparing the model %T: %w", model, err)
	}
	return nil
}

// PrepareForInference moves a model that will not be trained, such as a teacher, to the device and
// puts it in evaluation mode. Its weights are not synchronised.
func (a *Accelerator) PrepareForInference(ctx context.Context, model any) error {
	err := attempt.Do(func() error {
		if err := a.place(model); err != nil {
			return err
		}
		nn.Eval(model)
		return a.can.PrepareForInference(ctx, model)
	})
	if err != nil {
		return fmt.Errorf("preparing the model %T for inference: %w", model, err)
	}
	return nil
}

func (a *Accelerator) place(model any) error {
	if err := a.can.PlaceModel(model, a.device); err != nil {
		return err
	}
	if a.precision != amp.Float8 {
		return nil
	}
	converted := false
	err := torch.Try(func() { converted = float8.Convert(model, false) })
	if err != nil || converted {
		return err
	}
	// Not an error: it may be one part of a larger whole, and its layers are bf16 in any model.
	a.logger.Warn("only Linear layers run in fp8, and this model has none: it computes in bf16", "model", fmt.Sprintf("%T", model))
	return nil
}

func (a *Accelerator) prepareOptimizer(ctx context.Context, opt optim.Optimizer) error {
	if a.isPrepared(opt) {
		return nil
	}
	known := map[uintptr]bool{}
	for _, model := range a.models {
		for _, p := range nn.Parameters(model) {
			known[(*native.Tensor)(p.Tensor).Identity()] = true
		}
	}
	for _, p := range optim.Parameters(opt) {
		if !known[(*native.Tensor)(p.Tensor).Identity()] { // each rank would silently train its own
			return fmt.Errorf("its parameter %s is in no prepared model: pass that model to Prepare too", p.Name)
		}
	}
	if err := a.can.PrepareOptimizer(ctx, opt); err != nil {
		return err
	}
	a.optimizers = append(a.optimizers, opt)
	a.notePrepared(opt)
	return nil
}

// isPrepared compares only pointers, which is all that Prepare takes.
func (a *Accelerator) isPrepared(part any) bool {
	opt, isOptimizer := part.(optim.Optimizer)
	return isOptimizer && slices.Contains(a.optimizers, opt) || slices.Contains(a.models, part)
}

// PrepareLoader returns a loader of this rank's shard of a source, with its batches on the device.
// It fills in config's Rank, WorldSize, LocalSize, Device and AnyRank, and Seed if that is nil.
func PrepareLoader[B any](a *Accelerator, source data.Source[B], config data.Config) *data.Loader[B] {
	if config.Seed == nil {
		config.Seed = new(a.seed)
	}
	config.Rank = a.Rank()
	config.WorldSize = a.WorldSize()
	config.LocalSize = a.LocalSize()
	config.Device = a.device
	if a.can.ModelParallel {
		config.Rank, config.WorldSize = 0, 1
	}
	config.AnyRank = func(ctx context.Context, mine bool) (bool, error) {
		flag := []float64{asNumber(mine)}
		err := a.groupFor("the end of a stream").AllReduceFloats(ctx, flag, dist.Max)
		return flag[0] != 0, err
	}
	a.can.ObserveBatchSize(config.BatchSize)
	return data.NewLoader(source, config)
}

func asNumber(flag bool) float64 {
	if flag {
		return 1
	}
	return 0
}
