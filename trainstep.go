package gallop

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

// StepResult is what became of one update. Its tensors have one element and are on the device, so
// only reading them waits for a GPU.
type StepResult struct {
	// Number counts the run's updates from 1, skipped ones included.
	Number int
	// Loss is this rank's. Its mean over the ranks is the loss whose gradient was taken.
	Loss *torch.Tensor
	// GradNorm is the norm of the true gradients before clipping. It is nil without [ClipNorm].
	GradNorm *torch.Tensor
	// Scale is what the loss was multiplied by. It is nil unless the precision is float16.
	Scale *torch.Tensor

	stepped bool
	outcome amp.Outcome
}

// Applied reports whether the optimizer stepped. It does not after an overflow in float16, nor when
// [ClipNorm] finds a norm that is not finite, nor when [WeightBy] finds nothing to learn from.
func (r StepResult) Applied() bool { return r.stepped && r.outcome.Applied() }

// StepOption adjusts [TrainStep].
type StepOption func(*stepConfig)

type stepConfig struct {
	normLimit, valueLimit *float64
	count                 any // func(B) int
}

// ClipNorm clips the gradients as [Accelerator.ClipGradNorm] does, and reports their norm. A limit of
// +Inf only reports it. An update whose norm is not finite is skipped with a warning, and the tenth in
// a row is an error.
func ClipNorm(limit float64) StepOption { return func(c *stepConfig) { c.normLimit = &limit } }

// ClipValue clips the gradients as [Accelerator.ClipGradValue] does, after any [ClipNorm].
func ClipValue(limit float64) StepOption { return func(c *stepConfig) { c.valueLimit = &limit } }

// WeightBy makes every token or sample count alike, however they are spread over micro-batches and
// ranks. count says how many a batch's loss is the mean of. A batch with none is passed over.
func WeightBy[B any](count func(B) int) StepOption { return func(c *stepConfig) { c.count = count } }

// TrainStep makes one update from a window of micro-batches. It drops the old gradients, takes the
// mean of loss over the window as it is, short or not, averages the gradients across ranks once,
// unscales, clips, steps the optimizer and its schedulers, and calls [Accelerator.Update]. A rank
// with an empty window adds no gradient, but steps with the others.
//
// loss runs under [Accelerator.Autocast] in a scope of its own, and returns one element. A
// *[torch.Error] that it panics with becomes the error. If it fails before the optimizer steps, the
// window's gradients are dropped, and the update is not counted. If it fails on only some of several
// ranks, those must end the run or repeat the update: going on to the loader's next window is an error.
func TrainStep[B any](ctx context.Context, a *Accelerator, opt optim.Optimizer, window []B,
	loss func(B) *torch.Tensor, options ...StepOption,
) (result StepResult, err error) {
	var config stepConfig
	for _, option := range options {
		if option != nil {
			option(&config)
		}
	}
	number, started := a.updates+1, false
	err = attempt.Do(func() error {
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !a.isPrepared(opt):
			return errors.New("the optimizer has not been passed to Prepare")
		case a.update.noSync:
			return errors.New("TrainStep cannot run inside NoSync: give it a window of several batches instead")
		}
		if err := a.settleFailedUpdate(ctx); err != nil {
			return err
		}
		if _, err := a.followOptimizers(ctx); err != nil {
			return err
		}
		weights, total, err := weigh(ctx, a, window, config.count)
		if err != nil {
			return err
		}
		started = true
		a.ZeroGrad(opt)
		if result.Loss, err = accumulateTogether(ctx, a, window, loss, weights, total); err != nil {
			return err
		}
		if a.scaler.Enabled() {
			result.Scale = a.scaler.CurrentScale()
		}
		if total > 0 {
			if err := a.clipAndStep(ctx, opt, config, &result); err != nil {
				return err
			}
		}
		return a.endUpdate()
	})
	if err != nil {
		if started {
			a.abandon(opt, result.stepped)
		}
		a.noteFailedUpdate(number, err)
	} else {
		err = a.checkSkips() // the update is over, and the run can be saved
	}
	if err != nil {
		return StepResult{}, fmt.Errorf("update %d: %w", number, err)
	}
	result.Number = number
	return result, nil
}

// abandon clears away an update that failed, so that the next one does not inherit its gradients, or
// the scaler's belief that it has divided them.
func (a *Accelerator) abandon(opt optim.Optimizer, stepped bool) {
	_ = torch.Try(func() { a.ZeroGrad(opt) }) // the update's own error says more than these
	_ = a.scaler.Update()
	a.update.end()
	a.update.begun = stepped // a step that may be half made must not be saved
}

// weigh returns each batch's count and the mean over ranks of their sum, or nil and the window's
// length if there are no counts. The total is 0 only if no rank has anything to learn from.
func weigh[B any](ctx context.Context, a *Accelerator, window []B, counter any) (weights []float64, total float64, err error) {
	if counter == nil {
		return nil, float64(max(1, len(window))), nil
	}
	count, ok := counter.(func(B) int)
	if !ok || count == nil {
		return nil, 0, fmt.Errorf("WeightBy needs a %T for this window, not %T(%[2]v)", count, counter)
	}
	weights = make([]float64, len(window))
	torch.Scope(func() {
		for i, batch := range window {
			weights[i] = float64(count(batch))
		}
	})
	sum := []float64{0}
	for _, weight := range weights {
		if weight < 0 {
			return nil, 0, fmt.Errorf("WeightBy counted %v in a batch", weight)
		}
		sum[0] += weight
	}
	err = a.dataFor("the weight of a window").AllReduceFloats(ctx, sum, dist.Average)
	return weights, sum[0], err
}

// accumulateTogether keeps ranks in step whose every pass needs the others, whatever their windows' lengths.
func accumulateTogether[B any](ctx context.Context, a *Accelerator, window []B, loss func(B) *torch.Tensor,
	weights []float64, total float64,
) (sum *torch.Tensor, err error) {
	mine := float64(len(window))
	if weights != nil {
		mine = float64(len(slices.DeleteFunc(slices.Clone(weights), func(w float64) bool { return w == 0 })))
	}
	passes := []float64{mine, -mine}
	if a.can.weightSharder != nil {
		if err := a.dataFor("the length of a window").AllReduceFloats(ctx, passes, dist.Max); err != nil {
			return nil, err
		}
	}
	most, fewest := passes[0], -passes[1]
	run := func() error {
		sum, err = accumulate(ctx, a, window, loss, weights, total, mine < most)
		return err
	}
	if most == fewest && most > 0 {
		err = a.guarded(ctx, run)
	} else {
		err = a.guarded(ctx, func() error { return a.Join(ctx, run) })
	}
	return sum, err
}

// accumulate averages in the window's last pass or, if the window is short, in one more that has no loss.
func accumulate[B any](ctx context.Context, a *Accelerator, window []B, loss func(B) *torch.Tensor,
	weights []float64, total float64, short bool,
) (sum *torch.Tensor, err error) {
	last := len(window) - 1
	for weights != nil && last >= 0 && weights[last] == 0 {
		last--
	}
	if last < 0 {
		if total > 0 {
			err = a.Backward(ctx, nil)
		}
		return torch.Zeros(nil, a.device), err
	}
	for i, batch := range window[:last+1] {
		if weights != nil && weights[i] == 0 { // its mean would be 0/0
			continue
		}
		// The scope ends before the backward pass, which can then free each activation as it goes.
		weighted := torch.Tidy(func() (mean *torch.Tensor) {
			a.Autocast(func() { mean = loss(batch) })
			switch {
			case mean == nil:
				return nil
			case weights != nil:
				return mean.To(widen(mean.DType())).MulScalar(weights[i] / total)
			case total > 1:
				return mean.DivScalar(total)
			}
			return mean.To() // a handle of our own
		})
		if weighted == nil {
			return nil, errors.New("the loss function returned nil")
		}
		if i == last && !short {
			err = a.Backward(ctx, weighted)
		} else {
			err = a.NoSync(func() error { return a.Backward(ctx, weighted) })
		}
		if err == nil {
			sum = addLoss(sum, weighted)
		}
		weighted.Free()
		if err != nil {
			return nil, err
		}
	}
	if short {
		err = a.Backward(ctx, nil)
	}
	return sum, err
}

// addLoss replaces sum, which may be nil.
func addLoss(sum, weighted *torch.Tensor) *torch.Tensor {
	if sum == nil { // a copy, as the mean of some losses keeps the memory of all their terms
		return torch.Tidy(func() *torch.Tensor { return weighted.Detach().Clone() })
	}
	defer sum.Free()
	return torch.Tidy(func() *torch.Tensor { return sum.To(widen(sum.DType())).Add(weighted.Detach()) })
}

func widen(dtype torch.DType) torch.DType {
	if dtype == torch.Float64 {
		return dtype
	}
	return torch.Float32
}

func (a *Accelerator) clipAndStep(ctx context.Context, opt optim.Optimizer, config stepConfig, result *StepResult) (err error) {
	if config.normLimit != nil {
		if result.GradNorm, err = a.clipGradNorm(ctx, opt, *config.normLimit); err != nil {
			return err
		}
		if a.scaler.Enabled() { // its overflows are routine, so only the loss tells of a bad batch
			a.observeTensor(nil, result.Loss)
		}
	}
	if config.valueLimit != nil {
		if err := a.ClipGradValue(ctx, opt, *config.valueLimit); err != nil {
			return err
		}
	}
	result.stepped = true
	result.outcome, err = a.step(ctx, a.optimizerRecord(opt), result.GradNorm)
	return err
}
