package comm

import (
	"context"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// outline is a state without its tensors' elements.
type outline struct {
	Values  []byte
	Tensors []sketch
}

type sketch struct {
	Names []string // several for a tied tensor
	DType torch.DType
	Shape []int
}

// BroadcastState returns rank 0's state on every rank. The others get new CPU tensors.
func (g *Group) BroadcastState(ctx context.Context, state torch.State) (torch.State, error) {
	if g.Size() == 1 {
		return state, nil
	}
	var plan outline
	if g.Rank() == 0 {
		plan.Values = state.Values
		place := map[*torch.Tensor]int{}
		for _, name := range slices.Sorted(maps.Keys(state.Tensors)) {
			t := state.Tensors[name]
			if _, tied := place[t]; !tied {
				place[t] = len(plan.Tensors)
				plan.Tensors = append(plan.Tensors, sketch{DType: t.DType(), Shape: t.Shape()})
			}
			plan.Tensors[place[t]].Names = append(plan.Tensors[place[t]].Names, name)
		}
	}
	plan, err := BroadcastValue(ctx, g, plan, 0)
	if err != nil {
		return torch.State{}, err
	}
	if g.Rank() != 0 {
		state = torch.State{Values: plan.Values, Tensors: map[string]*torch.Tensor{}}
		for _, s := range plan.Tensors {
			t := torch.Empty(s.Shape, s.DType)
			for _, name := range s.Names {
				state.Tensors[name] = t
			}
		}
	}
	for _, s := range plan.Tensors {
		if t := state.Tensors[s.Names[0]]; t.Numel() > 0 {
			torch.Scope(func() { // as bytes, since no backend carries every dtype
				err = g.Run(ctx, Operation{Kind: Broadcast}, t.Detach().To(torch.CPU).Contiguous().Reshape(-1).ViewDType(torch.Uint8))
			})
		}
		if err != nil {
			return torch.State{}, err
		}
	}
	return state, nil
}
