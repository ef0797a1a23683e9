package optim

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
)

// BaseLRs returns the rate that each group had before the schedule touched it.
func (s *Scheduler) BaseLRs() []float64 {
	s.groups()
	return slices.Clone(s.base)
}

// SetBaseLRs gives each group another base rate, and the rate that the schedule would by now have made
// of it. What [Plateau] or the program has done to a rate besides stays, as a factor.
func (s *Scheduler) SetBaseLRs(rates ...float64) {
	groups := s.groups()
	if len(rates) != len(groups) || slices.ContainsFunc(rates, func(rate float64) bool { return !isRate(rate) }) {
		native.Fail("SetBaseLRs got %v, and needs a finite rate that is not negative for each of %d groups", rates, len(groups))
	}
	for i, g := range groups {
		if rates[i] == s.base[i] {
			continue
		}
		factor := 1.0
		if scheduled := s.replay(*g, s.base[i]); scheduled != 0 {
			factor = g.LR / scheduled
		}
		g.LR = factor * s.replay(*g, rates[i])
		s.base[i] = rates[i]
	}
}

// replay returns the present rate of a group that began at base.
func (s *Scheduler) replay(g Group, base float64) float64 {
	g.LR = base
	for step := range s.steps + 1 {
		s.schedule.set(&g, step, base)
	}
	return g.LR
}
