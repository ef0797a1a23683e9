package gallop

import (
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch/optim"
)

// schedulerRecord is a scheduler that the Accelerator steps.
type schedulerRecord struct {
	*optim.Scheduler
	unhook func()
}

// prepareSchedulers takes the schedulers of one call of Prepare. Each starts a new phase of training,
// and so replaces the others of its optimizer, unless they are meant to work together: they came in
// one call, or have taken as many steps, or one follows a metric.
func (a *Accelerator) prepareSchedulers(schedulers []*optim.Scheduler) {
	for _, next := range schedulers {
		if slices.ContainsFunc(a.schedulers, func(s *schedulerRecord) bool { return s.Scheduler == next }) {
			continue
		}
		if !slices.ContainsFunc(next.BaseLRs(), func(rate float64) bool { return rate != 0 }) {
			a.warnOnce("a scheduler starts from a learning rate of 0, so nothing will be learnt: set each group's LR before NewScheduler",
				"schedule", describeSchedule(next))
		}
		var kept []*schedulerRecord
		for _, old := range a.schedulers {
			together := slices.Contains(schedulers, old.Scheduler) || old.Steps() == next.Steps() || followsMetric(old.Scheduler) || followsMetric(next)
			if together || old.Optimizer() != next.Optimizer() {
				kept = append(kept, old)
				continue
			}
			a.logger.Info("a new scheduler replaces the old one; to keep both, pass both to Prepare",
				"old", describeSchedule(old.Scheduler), "new", describeSchedule(next))
			old.unhook()
		}
		kept = append(kept, &schedulerRecord{next, a.refuseStepsByHand(next)})
		a.schedulers = kept
	}
}

// refuseStepsByHand lets a program step a scheduler only before its first update, as it may to reach
// where an earlier run had got.
func (a *Accelerator) refuseStepsByHand(scheduler *optim.Scheduler) (unhook func()) {
	o, preparedAt := a.optimizerRecord(scheduler.Optimizer()), a.steps
	return scheduler.RegisterStepPreHook(func() {
		if !a.stepping && o.watch.lastStep > preparedAt {
			native.Fail("acc.Step and TrainStep step a prepared scheduler, so it would move twice: remove this call, or do not prepare it")
		}
	})
}

func followsMetric(scheduler *optim.Scheduler) bool {
	switch scheduler.Schedule().(type) {
	case optim.Plateau, *optim.Plateau:
		return true
	}
	return false
}

func describeSchedule(scheduler *optim.Scheduler) string {
	return fmt.Sprintf("%T%+[1]v", scheduler.Schedule())
}

// warnOfOverruns is for a length that was given in epochs, as in PyTorch it often is.
func (a *Accelerator) warnOfOverruns() {
	for _, s := range a.schedulers {
		if private.Overrun(s.Scheduler) {
			a.warnOnce("a schedule has run past its end: a prepared scheduler moves with each update, so its Steps count updates and not epochs",
				"schedule", describeSchedule(s.Scheduler), "steps", s.Steps())
		}
	}
}
