package optim

import (
	"encoding/json"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Scheduler sets an optimizer's learning rates by a [Schedule].
type Scheduler struct {
	optimizer Optimizer
	schedule  Schedule
	steps     int
	base      []float64 // each group's rate before the schedule touched it
	plateau   plateauProgress

	beforeStep hooks
}

// NewScheduler takes each group's rate as its base rate, and sets the rate for the first update.
func NewScheduler(opt Optimizer, schedule Schedule) *Scheduler {
	if opt == nil || schedule == nil {
		native.Fail("NewScheduler needs an optimizer and a schedule")
	}
	if err := schedule.check(); err != nil {
		native.Fail("schedule %s: %w", describe(schedule), err)
	}
	s := &Scheduler{optimizer: opt, schedule: schedule}
	s.groups()
	return s
}

// Optimizer returns the optimizer whose rates s sets.
func (s *Scheduler) Optimizer() Optimizer { return s.optimizer }

// Schedule returns what s was made with.
func (s *Scheduler) Schedule() Schedule { return s.schedule }

// Steps returns how often s has stepped, the steps of a loaded state included.
func (s *Scheduler) Steps() int { return s.steps }

// overrun reports whether s has stepped past the end of a schedule that is not meant to go on: a
// [Cosine], a [OneCycle] or a [Linear] that falls to zero, with or without a warm-up.
func (s *Scheduler) overrun() bool {
	schedule, steps := s.schedule, s.steps
	if w, ok := schedule.(warmUp); ok {
		schedule, steps = w.then, steps-w.steps
	}
	switch schedule := schedule.(type) {
	case Cosine:
		return steps > schedule.Steps
	case OneCycle:
		return steps > schedule.Steps
	case Linear:
		return steps > schedule.Steps && schedule.To == 0
	}
	return false
}

// Step sets the rates for the next update. Call it once after each update that was applied.
func (s *Scheduler) Step() {
	s.beforeStep.run()
	groups := s.groups()
	s.steps++
	for i, g := range groups {
		s.schedule.set(g, s.steps, s.base[i])
	}
}

// groups returns the optimizer's groups, having brought new ones to where the schedule is.
func (s *Scheduler) groups() []*Group {
	groups := s.optimizer.Groups()
	for i := len(s.base); i < len(groups); i++ {
		s.base = append(s.base, groups[i].LR)
		for step := range s.steps + 1 {
			s.schedule.set(groups[i], step, s.base[i])
		}
	}
	return groups
}

type savedSchedule struct {
	Schedule string          `json:"schedule"`
	Steps    int             `json:"steps"`
	Base     []float64       `json:"base_lrs"`
	Rates    []float64       `json:"lrs"`
	Plateau  plateauProgress `json:"plateau,omitzero"`
}

// State returns the schedule's progress and the rates.
func (s *Scheduler) State() (torch.State, error) {
	saved := savedSchedule{Schedule: describe(s.schedule), Steps: s.steps, Plateau: s.plateau}
	for i, g := range s.groups() {
		saved.Base = append(saved.Base, s.base[i])
		saved.Rates = append(saved.Rates, g.LR)
	}
	values, err := json.Marshal(saved)
	if err != nil {
		return torch.State{}, fmt.Errorf("saving the schedule %s: %w", saved.Schedule, err)
	}
	return torch.State{Values: values}, nil
}

// LoadState resumes the schedule, and sets the optimizer's rates. It may come before or after the
// optimizer's own LoadState. The schedule must have the settings that it was saved with: each rate
// follows from the last, so a Cosine that had reached zero would stay there if it were made longer.
func (s *Scheduler) LoadState(state torch.State) error {
	groups := s.optimizer.Groups()
	saved, err := s.read(state, len(groups))
	loaded := make([]Group, len(groups))
	if err == nil {
		err = torch.Try(func() {
			for i, g := range groups {
				loaded[i] = *g
				s.schedule.set(&loaded[i], saved.Steps, saved.Base[i]) // for the momentum of OneCycle
				loaded[i].LR = saved.Rates[i]
			}
		})
	}
	if err != nil {
		return fmt.Errorf("loading the schedule %s: %w", describe(s.schedule), err)
	}
	s.steps = saved.Steps
	s.base = saved.Base
	s.plateau = saved.Plateau
	for i, g := range groups {
		*g = loaded[i]
	}
	return nil
}

func (s *Scheduler) read(state torch.State, groups int) (saved savedSchedule, err error) {
	if err := decodeStrictly(state.Values, &saved); err != nil {
		return saved, err
	}
	switch {
	case saved.Schedule != describe(s.schedule):
		return saved, fmt.Errorf("it was saved by %s: resume with that, or use an optim.Func, which may change between runs", saved.Schedule)
	case len(state.Tensors) > 0:
		return saved, fmt.Errorf("it has %d tensors, but a schedule has none", len(state.Tensors))
	case saved.Steps < 0:
		return saved, fmt.Errorf("it has taken %d steps", saved.Steps)
	}
	for _, rates := range [][]float64{saved.Base, saved.Rates} {
		if len(rates) != groups {
			return saved, errGroupCount(len(rates), groups)
		}
		for _, rate := range rates {
			if rate < 0 {
				return saved, fmt.Errorf("it has a learning rate of %v", rate)
			}
		}
	}
	return saved, nil
}
