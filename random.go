package gallop

import (
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
)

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

// randomState is a rank's random state, and the size of the tensor groups that shared such states.
type randomState struct{ tensorRanks int }

const tensorRanksKey = "tensor_ranks"

func (r *randomState) PerRank() bool { return true }

func (r *randomState) State() (torch.State, error) {
	state, err := rng.Default().State()
	if r.tensorRanks > 1 {
		state.Tensors = map[string]*torch.Tensor{tensorRanksKey: torch.FromScalar(int64(r.tensorRanks))}
	}
	return state, err
}

func (r *randomState) LoadState(state torch.State) error {
	r.tensorRanks = 1
	if saved := state.Tensors[tensorRanksKey]; saved != nil {
		r.tensorRanks = int(saved.Item())
	}
	return rng.Default().LoadState(torch.State{Values: state.Values})
}

// resumeStream follows a load. A rank keeps the stream that it has loaded, unless that was another's.
func (a *Accelerator) resumeStream(saved *randomState, savedRanks, step int) {
	regrouped := saved.tensorRanks != a.axes.Tensor.Size()
	if regrouped && a.sameRandomness {
		rng.Seed(rng.Derive(a.seed, 0, step))
	}
	if regrouped || a.Rank() >= savedRanks {
		a.deriveStream(step)
	}
	a.streamChosen = true
}
