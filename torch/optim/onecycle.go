package optim

import (
	"cmp"
	"fmt"
	"math"
)

// OneCycle rises to the base rate and then falls far below where it began, while the momentum (for
// Adam, the first beta) does the opposite. It is PyTorch's OneCycleLR with the optimizer's rate as
// max_lr, except that it stays at its last rate if it is stepped past its end. A zero field means
// PyTorch's default.
type OneCycle struct {
	Steps          int
	Rise           float64 // the fraction of Steps spent rising: 0.3
	DivFactor      float64 // the peak rate over the first: 25
	FinalDivFactor float64 // the first rate over the last: 1e4
	Linear         bool    // straight lines in place of half cosines
	ThreePhase     bool    // falls back to the first rate as fast as it rose, and then on

	BaseMomentum  float64 // at the peak: 0.85
	MaxMomentum   float64 // at both ends: 0.95
	FixedMomentum bool    // leaves the momentum alone
}

func (c OneCycle) check() error {
	if c.ThreePhase && c.Rise > 0.5 {
		return fmt.Errorf("with ThreePhase, Rise must be at most 0.5, but is %v", c.Rise)
	}
	return cmp.Or(positive("Steps", c.Steps), fraction("Rise", c.Rise),
		notNegative("DivFactor", c.DivFactor), notNegative("FinalDivFactor", c.FinalDivFactor),
		fraction("BaseMomentum", c.BaseMomentum), fraction("MaxMomentum", c.MaxMomentum))
}

func (c OneCycle) set(g *Group, step int, peak float64) {
	type point struct{ step, rate, momentum float64 }
	var (
		first     = peak / cmp.Or(c.DivFactor, 25)
		low, high = cmp.Or(c.BaseMomentum, 0.85), cmp.Or(c.MaxMomentum, 0.95)
		rise      = float64(cmp.Or(c.Rise, 0.3) * float64(c.Steps))
		at        = float64(min(step, c.Steps-1))
	)
	points := []point{{0, first, high}, {rise - 1, peak, low}}
	if c.ThreePhase {
		points = append(points, point{2*rise - 2, first, high})
	}
	points = append(points, point{float64(c.Steps - 1), first / cmp.Or(c.FinalDivFactor, 1e4), high})
	for len(points) > 2 && at > points[1].step {
		points = points[1:]
	}
	from, to := points[0], points[1]
	progress := 1.0
	if to.step != from.step {
		progress = (at - from.step) / (to.step - from.step)
	}
	g.LR = c.between(from.rate, to.rate, progress)
	momentum := c.between(from.momentum, to.momentum, progress)
	switch {
	case c.FixedMomentum:
	case g.Beta1 != 0 || g.Beta2 != 0:
		g.Beta1 = momentum
	default:
		g.Momentum = momentum
	}
}

func (c OneCycle) between(from, to, progress float64) float64 {
	if c.Linear {
		return float64((to-from)*progress) + from
	}
	return to + float64((from-to)/2*(cos(math.Pi*progress)+1))
}
