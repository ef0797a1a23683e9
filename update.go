package gallop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

// update is how far the present update has come.
type update struct {
	noSync bool // inside NoSync
	begun  bool // there has been a backward pass

	unsynced []optim.Optimizer // may have gradients that were only accumulated; this outlasts an update
	unscaled []optim.Optimizer
	earlier  int               // how many of those were unscaled before the last backward pass
	dropped  []optim.Optimizer // lost their gradients after the scaler had divided them
}

func (u *update) unfinished() bool { return u.begun || len(u.unsynced) > 0 }

func (u *update) end() {
	*u = update{noSync: u.noSync, unsynced: u.unsynced, unscaled: u.unscaled[:0]}
}

// Autocast runs a forward pass and its loss in the run's precision, on this goroutine. To switch it
// off for a part, use [amp.Autocast] with [amp.Float32].
func (a *Accelerator) Autocast(f func()) { amp.Autocast(a.device, a.precision, f) }

// NoSync makes each [Accelerator.Backward] in f only accumulate, for every model. The next one
// outside combines it all across ranks.
func (a *Accelerator) NoSync(f func() error) (err error) {
	if a.can.NoAccumulation {
		return fmt.Errorf("the strategy %T cannot accumulate gradients: use one batch for each update", a.strategy)
	}
	Override(&a.update.noSync, true, func() { err = f() })
	return err
}

// ZeroGrad drops the gradients of an optimizer's parameters.
func (a *Accelerator) ZeroGrad(opt optim.Optimizer) {
	a.can.ZeroGrad(opt)
	if o := a.optimizerRecord(opt); o != nil {
		o.watch.kept = false
		o.clipped = false
	}
	u := &a.update
	u.unsynced = slices.DeleteFunc(u.unsynced, func(other optim.Optimizer) bool { return other == opt })
	if a.scaler.Enabled() && slices.Contains(u.unscaled, opt) && !slices.Contains(u.dropped, opt) {
		u.dropped = append(u.dropped, opt)
	}
}

func (a *Accelerator) checkReady(call string, opt optim.Optimizer) error {
	switch {
	case !a.isPrepared(opt):
		return errors.New(call + ": the optimizer has not been passed to Prepare")
	case slices.Contains(a.update.unsynced, opt):
		return errors.New(call + ": the last Backward was inside NoSync, so the gradients have not been averaged: make that one outside")
	case slices.Contains(a.update.dropped, opt):
		return errors.New(call + ": this optimizer's gradients were unscaled and then dropped: call Update after each update, even one that you skip")
	}
	return nil
}

// Unscale makes an optimizer's gradients the true ones, to look at or to change. Clipping and
// [Accelerator.Step] do so by themselves, and doing so again with no Backward between does nothing.
func (a *Accelerator) Unscale(ctx context.Context, opt optim.Optimizer) error {
	if err := a.checkReady("Unscale", opt); err != nil {
		return err
	}
	if i := slices.Index(a.update.unscaled, opt); i >= 0 {
		if i < a.update.earlier && a.scaler.Enabled() {
			return errors.New("a Backward may have added scaled gradients to unscaled ones: unscale or clip only after the last Backward of an update")
		}
		return nil
	}
	if err := a.scaler.Unscale(ctx, opt); err != nil {
		return err
	}
	a.update.unscaled = append(a.update.unscaled, opt)
	return nil
}

func (a *Accelerator) beforeClipping(ctx context.Context, call string, opt optim.Optimizer) error {
	if a.can.NoClipping {
		return fmt.Errorf("%s: the strategy %T cannot clip gradients", call, a.strategy)
	}
	if err := a.checkReady(call, opt); err != nil {
		return err
	}
	return a.Unscale(ctx, opt)
}

// ClipGradNorm unscales an optimizer's gradients, scales them down to a joint Euclidean norm of at
// most limit, and returns the norm that they had. A limit of +Inf only measures. If the norm is not
// finite, and is still not at the next [Accelerator.Step], that is skipped.
func (a *Accelerator) ClipGradNorm(ctx context.Context, opt optim.Optimizer, limit float64) (*torch.Tensor, error) {
	norm, err := a.clipGradNorm(ctx, opt, limit)
	if err != nil || a.scaler.Enabled() {
		return norm, err
	}
	return norm, torch.Try(func() { a.optimizerRecord(opt).clipped = a.onGPU(norm) || !isFinite(norm.Item()) })
}

func (a *Accelerator) clipGradNorm(ctx context.Context, opt optim.Optimizer, limit float64) (norm *torch.Tensor, err error) {
	if err := a.beforeClipping(ctx, "ClipGradNorm", opt); err != nil {
		return nil, err
	}
	err = attempt.Do(func() (err error) {
		norm = torch.Tidy(func() *torch.Tensor {
			params := optim.Parameters(opt)
			norm := optim.GradNorm(a.counted(params), 2)
			if a.gradientsAreSharded() {
				if norm.Device() != a.device { // this rank counts no gradient on its GPU, and a copy would wait for that
					norm = torch.Full(nil, norm.Item(), torch.Float32, a.device)
				}
				square := norm.To(torch.Float32).Square()
				if err = a.groupFor("the gradient norm").AllReduce(ctx, square, dist.Sum); err != nil {
					return nil
				}
				norm = square.Sqrt()
			}
			if !math.IsInf(limit, 1) {
				optim.ClipGradsWithNorm(params, limit, norm)
			}
			return norm
		})
		return err
	})
	return norm, err
}

// ClipGradValue unscales an optimizer's gradients, and clamps each element to [-limit, limit].
func (a *Accelerator) ClipGradValue(ctx context.Context, opt optim.Optimizer, limit float64) error {
	if err := a.beforeClipping(ctx, "ClipGradValue", opt); err != nil {
		return err
	}
	return torch.Try(func() { optim.ClipGradValue(optim.Parameters(opt), limit) })
}

// Step steps an optimizer and its prepared schedulers, unless float16 gradients overflowed, or
// [Accelerator.ClipGradNorm] has found a norm that is not finite. It leaves the gradients in place. In
// float16 on a GPU, a scheduler makes it wait for the outcome.
//
// On several ranks, it refuses gradients that have not been averaged.
func (a *Accelerator) Step(ctx context.Context, opt optim.Optimizer) (outcome amp.Outcome, err error) {
	if err := a.checkReady("Step", opt); err != nil {
		return outcome, err
	}
	o := a.optimizerRecord(opt)
	if err := attempt.Do(func() error { return a.checkAveraged(ctx, o) }); err != nil {
		return outcome, fmt.Errorf("Step: %w", err)
	}
	var norm *torch.Tensor
	if o.clipped { // the program may have mended the gradients since
		o.clipped = false
		if norm, err = a.clipGradNorm(ctx, opt, math.Inf(1)); err != nil {
			return outcome, err
		}
		defer norm.Free()
	}
	return a.step(ctx, o, norm)
}

// step is skipped if there is a norm, and that is not finite.
func (a *Accelerator) step(ctx context.Context, o *optimizerRecord, norm *torch.Tensor) (outcome amp.Outcome, err error) {
	if holdsAverage(o.models) {
		return outcome, errors.New("a step inside MovingAverage.Use would be undone at its end: only evaluate or export there")
	}
	a.checkDropped(o)
	o.noteRates()
	a.stepping = true
	defer func() { a.stepping = false }()
	err = attempt.Do(func() (err error) {
		if err := a.compareBeforeStep(ctx, o); err != nil {
			return err
		}
		if err := a.beforeStep(ctx, o); err != nil {
			return err
		}
		byNorm := norm != nil && !a.scaler.Enabled()
		strategyErr := a.can.Step(ctx, o.opt, func() {
			if byNorm {
				outcome, err = a.stepIfFinite(o, norm)
			} else {
				outcome, err = a.scaler.Step(ctx, o.opt)
			}
		})
		if err := cmp.Or(err, strategyErr); err != nil {
			return err
		}
		// Rather than wait for a GPU to tell of so rare a skip, a schedule moves on.
		presumed := byNorm && !private.OutcomeKnown(outcome)
		for _, scheduler := range a.schedulers {
			if scheduler.Optimizer() == o.opt && (presumed || outcome.Applied()) {
				scheduler.Step()
			}
		}
		a.noteStep(o)
		return nil
	})
	return outcome, err
}

// Update ends an update, once every optimizer has had its [Accelerator.Step]. It adapts the gradient
// scale, and counts the update whether or not it was applied. It fails if too many in a row were not.
func (a *Accelerator) Update() error {
	if err := a.endUpdate(); err != nil {
		return err
	}
	return a.checkSkips()
}

func (a *Accelerator) endUpdate() error {
	a.unaudited++
	if isDue(a.unaudited, auditEvery) {
		a.audit()
	}
	a.update.end()
	a.updates++
	a.measureUpdate()
	a.yield()
	return a.scaler.Update()
}

// yield lets Go's scheduler run now and then. Once a goroutine has run for 10 ms without that, the
// runtime's monitor thread wakes every 20 µs for a while, and takes the time from a rank's core.
func (a *Accelerator) yield() {
	if now := time.Now(); now.Sub(a.yielded) > 5*time.Millisecond {
		runtime.Gosched()
		a.yielded = now
	}
}

// Updates returns how many updates the run has made, those before a resume included.
func (a *Accelerator) Updates() int { return a.updates }
