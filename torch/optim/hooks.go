package optim

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
)

// RegisterStepPreHook makes each step call hook first, also one that is then skipped. A hook that
// panics stops the step before anything has changed. Hooks run in the order they were registered.
func (o *Standard) RegisterStepPreHook(hook func()) (remove func()) { return o.beforeStep.add(hook) }

// RegisterStepPostHook makes each step call hook last, also one that was skipped.
func (o *Standard) RegisterStepPostHook(hook func()) (remove func()) { return o.afterStep.add(hook) }

// RegisterStepPreHook is [Standard.RegisterStepPreHook] for [Scheduler.Step].
func (s *Scheduler) RegisterStepPreHook(hook func()) (remove func()) { return s.beforeStep.add(hook) }

// hooks holds pointers, since functions cannot be compared.
type hooks []*func()

func (h *hooks) add(hook func()) (remove func()) {
	if hook == nil {
		native.Fail("the step hook is nil")
	}
	*h = append(*h, &hook)
	return func() { // on a copy, so that a hook may remove itself
		*h = slices.DeleteFunc(slices.Clone(*h), func(other *func()) bool { return other == &hook })
	}
}

func (h *hooks) run() {
	for _, hook := range *h {
		(*hook)()
	}
}
