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
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Prepare readies models, optimizers and schedulers, in any order. A model gets
// [Accelerator.PrepareModel]. An optimizer's parameters must be those of prepared models. A scheduler
// is from then on stepped after each applied step of its optimizer, and must not be stepped by hand.
//
// It may be called again at any point between updates, for a model that has gained or lost layers, and
// for new optimizers and schedulers. A new scheduler replaces one of the same optimizer that is under
// way, unless both are passed.
func (a *Accelerator) Prepare(ctx context.Context, parts ...any) error {
	var optimizers []optim.Optimizer
	var schedulers []*optim.Scheduler
	for _, part := range parts {
		if v := reflect.ValueOf(part); v.Kind() != reflect.Pointer || v.IsNil() {
			return fmt.Errorf("Prepare takes pointers to models, optimizers and schedulers, not %T(%[1]v)", part)
		}
		switch part := part.(type) {
		case optim.Optimizer:
			optimizers = append(optimizers, part)
		case *optim.Scheduler:
			optimizers = append(optimizers, part.Optimizer())
			schedulers = append(schedulers, part)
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
	a.prepareSchedulers(schedulers)
	return nil
}

// PrepareModel moves a model to the device, gives it rank 0's weights, and makes
// [Accelerator.Backward] combine its gradients across ranks. It changes the model in place and wraps
// nothing. Preparing a model again does so for the layers that it has gained, and otherwise nothing.
func (a *Accelerator) PrepareModel(ctx context.Context, model any) error {
	err := attempt.Do(func() error {
		params := nn.Parameters(model)
		if len(params) == 0 {
			return errors.New("it has no parameters (a loader comes from PrepareLoader)")
		}
		m := a.modelRecord(model)
		if m != nil && slices.Equal(m.params, params) {
			return nil
		}
		if err := a.place(model); err != nil {
			return err
		}
		if err := a.strategy.PrepareModel(ctx, model); err != nil {
			return err
		}
		if m == nil {
			m = &modelRecord{model: model, name: fmt.Sprintf("model %d (%T)", len(a.models)+1, model), trains: isTraining(model)}
			a.models = append(a.models, m)
			a.notePrepared(model)
		}
		m.params = nn.Parameters(model) // a strategy may have replaced them
		a.watchWrites(m)
		a.unaudited = 0
		a.chooseStream()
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
	if a.can.weightSharder == nil {
		nn.Materialize(model)
	}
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
	o := a.optimizerRecord(opt)
	first := o == nil
	switch {
	case first:
		o = &optimizerRecord{opt: opt}
		o.averaging.steppedAfter = a.replicas.passes
	case !o.changed():
		return nil
	}
	added := o.added()
	// A run on one rank may add a group of tensors that are in no model, as nothing averages them.
	if first || a.followsGroups() {
		if _, err := a.prepareOwners(ctx, added); err != nil {
			return err
		}
	}
	if err := a.checkSplitParameters(opt, added); err != nil {
		return err
	}
	if err := a.can.PrepareOptimizer(ctx, opt); err != nil {
		return err
	}
	o.adopt(added, a.models)
	a.watchOptimizer(o)
	a.unaudited = 0
	if first {
		a.optimizers = append(a.optimizers, o)
		a.notePrepared(opt)
		a.warnOfManyOptimizers(o)
	}
	return nil
}

// checkSplitParameters refuses an optimizer whose state could not be put together again for a checkpoint.
func (a *Accelerator) checkSplitParameters(opt optim.Optimizer, params []torch.NamedTensor) error {
	at := slices.IndexFunc(params, func(p torch.NamedTensor) bool { return placement.Of(p.Tensor) != nil })
	standard, ok := opt.(*optim.Standard)
	switch {
	case at < 0:
	case !ok:
		return fmt.Errorf("its parameter %s is split among ranks, which a %T cannot train: write it as an optim.Rule", params[at].Name, opt)
	case !standard.Elementwise():
		a.warnOnce("an optim.Rule gets only this rank's part of a split layer, which is right only if it treats each element on its own")
	}
	return nil
}

// isPrepared compares only pointers, which is all that Prepare takes.
func (a *Accelerator) isPrepared(part any) bool {
	opt, isOptimizer := part.(optim.Optimizer)
	return isOptimizer && a.optimizerRecord(opt) != nil || a.modelRecord(part) != nil
}

// PrepareLoader returns a loader of this rank's shard of a source, with its batches on the device.
// It fills in config's Rank, WorldSize, LocalSize, Device and AnyRank, and Seed if that is nil.
func PrepareLoader[B any](a *Accelerator, source data.Source[B], config data.Config) *data.Loader[B] {
	if config.Seed == nil {
		config.Seed = new(a.seed)
	}
	config.Rank = a.axes.Data.Rank()
	config.WorldSize = a.axes.Data.Size()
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
