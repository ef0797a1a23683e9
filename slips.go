package gallop

import (
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/clipguard"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/swapped"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// stepWatch notices habits from PyTorch and Accelerate that would train the wrong thing without an
// error. One that is never right is refused. One that a program might mean gets a warning, once.
type stepWatch struct {
	lastStep int // the number, among all optimizers' steps, of its last through the Accelerator
	// Between its first two steps: its gradients have not been dropped, and a pass has added to them.
	kept, addedTo bool
	hooks         []func() // each removes one
}

// warnOnce is for what all ranks would say alike.
func (a *Accelerator) warnOnce(message string, args ...any) {
	if a.IsMain() && !slices.Contains(a.warned, message) {
		a.warned = append(a.warned, message)
		a.logger.Warn(message, args...)
	}
}

// holdsAverage reports whether a model is inside nn.MovingAverage.Use.
func holdsAverage(models []*modelRecord) bool {
	return slices.ContainsFunc(models, func(m *modelRecord) bool { return swapped.Any(m.params) })
}

// hookable is an optimizer that is or embeds an optim.Standard.
type hookable interface {
	RegisterStepPreHook(hook func()) (remove func())
	RegisterStepPostHook(hook func()) (remove func())
}

// watchOptimizer has package optim tell of calls that go past the Accelerator.
func (a *Accelerator) watchOptimizer(o *optimizerRecord) {
	w := &o.watch
	w.unhook()
	if opt, ok := o.opt.(hookable); ok {
		ifByHand := func(hook func(*optimizerRecord)) func() {
			return func() {
				if !a.stepping {
					hook(o)
				}
			}
		}
		w.hooks = append(w.hooks, opt.RegisterStepPreHook(ifByHand(a.checkStepByHand)), opt.RegisterStepPostHook(ifByHand(a.noteStep)))
	}
	if a.splitsLayers() {
		w.hooks = append(w.hooks, clipguard.Add(optim.Parameters(o.opt), refuseNormOfParts))
	}
	if a.scaler.Enabled() {
		w.hooks = append(w.hooks, clipguard.Add(optim.Parameters(o.opt), a.checkClippingByHand))
	}
}

func (w *stepWatch) unhook() {
	for _, remove := range w.hooks {
		remove()
	}
	w.hooks = nil
}

// unhook leaves the optimizers and schedulers to the program, which may go on using them.
func (a *Accelerator) unhook() error {
	for _, o := range a.optimizers {
		o.watch.unhook()
	}
	for _, scheduler := range a.schedulers {
		scheduler.unhook()
	}
	return nil
}

// gradientsAreScaled gives the benefit of the doubt once any are not, as optimizers may share parameters.
func (a *Accelerator) gradientsAreScaled() bool {
	unscaled := func(o *optimizerRecord) bool { return a.scaler.Unscaled(o.opt) }
	return a.scaler.Enabled() && a.update.begun && !slices.ContainsFunc(a.optimizers, unscaled)
}

func (a *Accelerator) checkStepByHand(o *optimizerRecord) {
	if a.gradientsAreScaled() {
		native.Fail("opt.Step would use gradients that are still multiplied by the fp16 scale: call acc.Step(ctx, opt), and then acc.Update()")
	}
	if a.replicas.promised() && a.hasLocalGradients(o) {
		a.warnOnce("opt.Step has used gradients that acc.Backward has not averaged, so each rank may be training its own model: " +
			"call acc.Backward(ctx, loss) in place of loss.Backward()")
	}
}

func refuseNormOfParts(call string, param torch.NamedTensor) {
	if call == "ClipGradNorm" && placement.Of(param.Tensor) != nil {
		native.Fail("optim.ClipGradNorm: %q is only this rank's part, so the norm would be too small: call acc.ClipGradNorm(ctx, opt, limit)", param.Name)
	}
}

// checkClippingByHand only warns, since the program may have multiplied its limit by the scale.
func (a *Accelerator) checkClippingByHand(call string, _ torch.NamedTensor) {
	if call != "GradNorm" && a.gradientsAreScaled() {
		a.warnOnce("gradients were clipped while still multiplied by the fp16 scale: call acc.ClipGradNorm or acc.ClipGradValue")
	}
}

// noteKeptGradients goes before a backward pass. The program may have dropped or zeroed gradients in
// any way, so it looks at them, which it does at most once for each optimizer.
func (a *Accelerator) noteKeptGradients() {
	for _, o := range a.optimizers {
		if w := &o.watch; w.kept && !w.addedTo {
			w.kept = torch.Tidy(func() bool { return hasGradients(optim.Parameters(o.opt)) })
			w.addedTo = true
		}
	}
}

func hasGradients(params []torch.NamedTensor) bool {
	exists := func(p torch.NamedTensor) bool { return identity(p.Tensor) != 0 && p.Tensor.Grad() != nil }
	params = slices.DeleteFunc(params, func(p torch.NamedTensor) bool { return !exists(p) })
	return len(params) > 0 && optim.GradNorm(params, math.Inf(1)).Item() != 0
}

// checkDropped goes before a step.
func (a *Accelerator) checkDropped(o *optimizerRecord) {
	w := &o.watch
	if w.kept && w.addedTo {
		a.warnOnce("an optimizer has stepped with the last update's gradients added to this one's: call acc.ZeroGrad(opt) in each update")
	}
	w.kept = w.lastStep == 0
	a.steps++
	w.lastStep = a.steps
}

// warnOfManyOptimizers is for a loop that makes a new optimizer in each epoch.
func (a *Accelerator) warnOfManyOptimizers(o *optimizerRecord) {
	const plausible = 3
	own, count := identitiesOf(o.params), 0
	for _, other := range a.optimizers {
		if len(other.params) > 0 && own[identity(other.params[0].Tensor)] {
			count++
		}
	}
	if count > plausible {
		a.warnOnce("several optimizers have been prepared for the same parameters, and each keeps its state until the run ends: "+
			"to change the learning rate, set a group's LR or prepare a new scheduler", "count", count)
	}
}

// auditEvery is in updates since the last Prepare. The first few audits come sooner.
const auditEvery = 1024

// audit walks the models for what no single call shows. It involves no other rank, and no wait.
func (a *Accelerator) audit() {
	if !a.IsMain() || len(a.optimizers) == 0 {
		return
	}
	a.warnOfOverruns()
	var trained [][]torch.NamedTensor
	for _, o := range a.optimizers {
		trained = append(trained, o.params, optim.Parameters(o.opt))
	}
	known := identitiesOf(trained...)
	for _, m := range a.models {
		_ = torch.Try(func() { // the program may have freed a model that it is done with
			torch.Scope(func() { a.auditModel(m, known) })
		})
	}
}

func (a *Accelerator) auditModel(m *modelRecord, trained map[uintptr]bool) {
	for _, p := range nn.Parameters(m.model) {
		local := placement.ShareOf(p.Tensor).Local
		if !trained[identity(p.Tensor)] && p.Tensor.RequiresGrad() && local != nil && local.Grad() != nil {
			a.warnOnce("a parameter gets gradients but is in no prepared optimizer: add it with AddGroup, or freeze it", "parameter", p.Name, "model", m.name)
			break
		}
	}
	training := isTraining(m.model)
	if m.trains && !training && m.steppedIn > a.updates {
		a.warnOnce("a model is being trained in evaluation mode: call nn.Train after evaluating", "model", m.name)
	}
	m.trains = m.trains || training
}

// isTraining reports whether any layer is in training mode.
func isTraining(model any) bool {
	for _, module := range nn.Modules(model) {
		if layer, ok := module.(interface{ Training() bool }); ok && layer.Training() {
			return true
		}
	}
	return false
}
