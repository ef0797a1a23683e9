package optim

import (
	"cmp"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/internal/native"
)

// Plateau lowers the rate when the metric given to [Scheduler.Observe] stops improving. It is
// PyTorch's ReduceLROnPlateau.
type Plateau struct {
	Patience int     // observations without improvement to put up with; PyTorch's default is 10
	Factor   float64 // on the rate; 0 means 0.1
	Cooldown int     // observations to wait after lowering the rate
	MinLR    float64
	Maximize bool // a higher metric is better

	// Threshold is the least change that counts as an improvement, as a fraction of the best metric
	// unless Absolute is set. 0 means 1e-4, and a negative one means any change.
	Threshold float64
	Absolute  bool
}

// minReduction is the smallest change of rate that is worth making.
const minReduction = 1e-8

type plateauProgress struct {
	Best     *float64 `json:"best,omitempty"`
	Bad      int      `json:"bad"`
	Cooldown int      `json:"cooldown"`
}

func (p Plateau) check() error {
	if math.IsNaN(p.Threshold) {
		return fmt.Errorf("the threshold is %v", p.Threshold)
	}
	return cmp.Or(notNegative("Patience", p.Patience), fraction("Factor", p.Factor),
		notNegative("Cooldown", p.Cooldown), notNegative("MinLR", p.MinLR))
}

func (Plateau) set(*Group, int, float64) {}

// Observe gives a [Plateau] schedule its metric, usually once after each evaluation. Every rank
// must give the same one. A metric that is not finite is no improvement, and one given during the
// warm-up is ignored.
func (s *Scheduler) Observe(metric float64) {
	schedule, warmUpSteps := s.schedule, 0
	if w, ok := schedule.(warmUp); ok {
		schedule, warmUpSteps = w.then, w.steps
	}
	p, ok := schedule.(interface {
		observe(*plateauProgress, []*Group, float64)
	})
	if !ok {
		native.Fail("Observe: the schedule %s takes no metric: only optim.Plateau does", describe(schedule))
	}
	if s.steps >= warmUpSteps {
		p.observe(&s.plateau, s.groups(), metric)
	}
}

func (p Plateau) observe(progress *plateauProgress, groups []*Group, metric float64) {
	progress.Bad++
	if !math.IsNaN(metric) && !math.IsInf(metric, 0) && (progress.Best == nil || p.improves(metric, *progress.Best)) {
		progress.Best = &metric
		progress.Bad = 0
	}
	if progress.Cooldown > 0 {
		progress.Cooldown--
		progress.Bad = 0
	}
	if progress.Bad <= p.Patience {
		return
	}
	progress.Cooldown = p.Cooldown
	progress.Bad = 0
	for _, g := range groups {
		if rate := max(g.LR*cmp.Or(p.Factor, 0.1), p.MinLR); g.LR-rate > minReduction {
			g.LR = rate
		}
	}
}

func (p Plateau) improves(metric, best float64) bool {
	margin := max(0, cmp.Or(p.Threshold, 1e-4))
	if !p.Maximize {
		margin = -margin
	}
	bar := best * (1 + margin)
	if p.Absolute {
		bar = best + margin
	}
	if p.Maximize {
		return metric > bar
	}
	return metric < bar
}
