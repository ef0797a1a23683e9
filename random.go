package gallop

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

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
type randomState struct {
	tensorRanks int
	// Kinds of device, such as "cuda", that only the last loaded state had, and that only this machine has.
	lost, gained []string
}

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
	values, err := r.fitToMachine(state.Values)
	if err != nil {
		return fmt.Errorf("loading random state: %w", err)
	}
	return rng.Default().LoadState(torch.State{Values: values})
}

// fitToMachine leaves out the generators of any kind of device that is not here.
func (r *randomState) fitToMachine(values []byte) ([]byte, error) {
	present, err := rng.Default().State()
	if err != nil {
		return nil, err
	}
	var saved, here map[string]json.RawMessage
	if err := errors.Join(json.Unmarshal(values, &saved), json.Unmarshal(present.Values, &here)); err != nil {
		return nil, err
	}
	r.lost = kindsOnlyIn(saved, here)
	r.gained = kindsOnlyIn(here, saved)
	maps.DeleteFunc(saved, func(device string, _ json.RawMessage) bool { return slices.Contains(r.lost, kindOf(device)) })
	return json.Marshal(saved)
}

func kindOf(device string) string {
	kind, _, _ := strings.Cut(device, ":")
	return kind
}

func kindsOnlyIn(these, others map[string]json.RawMessage) []string {
	kinds := map[string]bool{}
	for device := range these {
		kinds[kindOf(device)] = true
	}
	for device := range others {
		delete(kinds, kindOf(device))
	}
	return slices.Sorted(maps.Keys(kinds))
}

// resumeStream follows a load. A rank keeps the stream that it has loaded, unless that was another's.
func (a *Accelerator) resumeStream(saved *randomState, savedRanks, step int) {
	regrouped := saved.tensorRanks != a.axes.Tensor.Size()
	if regrouped && a.sameRandomness {
		rng.Seed(rng.Derive(a.seed, 0, step))
	}
	// A generator that the checkpoint lacks could be in the same state on every rank.
	unseeded := slices.Contains(saved.gained, a.Device().Type())
	if regrouped || unseeded || a.Rank() >= savedRanks {
		a.deriveStream(step)
	}
	a.streamChosen = true

	const outcome = ": the run goes on, but its random draws and rounding may differ from an unbroken run's"
	switch {
	case !a.IsMain():
	case len(saved.lost) > 0:
		a.logger.Warn("the checkpoint comes from a machine with a kind of GPU that this one lacks"+outcome, "saved_on", saved.lost[0], "device", a.Device())
	case unseeded:
		a.logger.Warn("the checkpoint comes from a machine without this kind of GPU"+outcome, "device", a.Device())
	}
}
