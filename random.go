package gallop

import "github.com/gallop-ml/gallop/rng"

// chooseStream moves each rank to a random stream of its own, once. The ranks of a tensor group share one,
// since they must draw the same masks for the activations that they all have.
func (a *Accelerator) chooseStream() {
	if !a.streamChosen && a.axes.Data.Rank() != 0 {
		a.deriveStream(0)
	}
	a.streamChosen = true
}

func (a *Accelerator) deriveStream(step int) {
	if !a.sameRandomness {
		rng.Seed(rng.Derive(a.seed, a.axes.Data.Rank(), step))
	}
}

// resumeStream follows a load. A rank keeps the stream that it has loaded, unless that was another's.
func (a *Accelerator) resumeStream(saved *randomState, savedRanks, step int) {
	regrouped := saved.tensorRanks != a.axes.Tensor.Size()
	if regrouped && a.sameRandomness {
		rng.Seed(rng.Derive(a.seed, 0, step))
	}
	// A generator that the checkpoint lacks could be in the same state on every rank.
	if regrouped || saved.unseeded || a.Rank() >= savedRanks {
		a.deriveStream(step)
	}
	a.streamChosen = true

	const outcome = ": the run goes on, but its random draws and rounding may differ from an unbroken run's"
	switch {
	case !a.IsMain():
	case saved.lost:
		a.logger.Warn("the checkpoint comes from a machine with a kind of GPU that this one lacks"+outcome, "device", a.device)
	case saved.unseeded:
		a.logger.Warn("the checkpoint comes from a machine without this GPU"+outcome, "device", a.device)
	}
}
