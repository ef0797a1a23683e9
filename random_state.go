package gallop

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
)

// randomState is a rank's random state as a part of a checkpoint. It loads on any machine.
type randomState struct {
	device      torch.Device // this rank's
	tensorRanks int          // the size of the tensor groups that shared such states

	lost     bool // the last loaded state had a kind of GPU that this machine has not
	unseeded bool // it had no generator for the device
}

const (
	tensorRanksKey = "tensor_ranks"
	gpuKey         = "gpu" // the index of the rank's own
)

func (r *randomState) PerRank() bool { return true }

func (r *randomState) State() (torch.State, error) {
	state, err := rng.Default().State()
	state.Tensors = map[string]*torch.Tensor{}
	if r.tensorRanks > 1 {
		state.Tensors[tensorRanksKey] = torch.FromScalar(int64(r.tensorRanks))
	}
	if r.device.Type() == "cuda" {
		state.Tensors[gpuKey] = torch.FromScalar(int64(r.device.Index()))
	}
	return state, err
}

func (r *randomState) LoadState(state torch.State) error {
	r.tensorRanks = 1
	if saved := state.Tensors[tensorRanksKey]; saved != nil {
		r.tensorRanks = int(saved.Item())
	}
	present, err := rng.Default().State()
	var saved, here generators
	if err := errors.Join(err, json.Unmarshal(state.Values, &saved), json.Unmarshal(present.Values, &here)); err != nil {
		return fmt.Errorf("loading random state: %w", err)
	}

	// A rank's stream follows it to another GPU, as when the ranks are laid out on the nodes in another way.
	if gpu := state.Tensors[gpuKey]; gpu != nil && r.device.Type() == "cuda" {
		if own := saved[torch.CUDA(int(gpu.Item())).String()]; own != nil {
			saved[r.device.String()] = own
		}
	}
	count := len(saved)
	maps.DeleteFunc(saved, func(device string, _ json.RawMessage) bool { return !here.haveKindOf(device) })
	r.lost = len(saved) < count
	r.unseeded = saved[r.device.String()] == nil && here[r.device.String()] != nil

	values, _ := json.Marshal(saved) // it was read from JSON
	return rng.Default().LoadState(torch.State{Values: values})
}

// generators are the parts of an [rng.State], under names such as "cpu" and "cuda:0".
type generators map[string]json.RawMessage

func (g generators) haveKindOf(device string) bool {
	kind, _, _ := strings.Cut(device, ":")
	for name := range g {
		if other, _, _ := strings.Cut(name, ":"); other == kind {
			return true
		}
	}
	return false
}
