package comm

import (
	"context"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// stateLayout is a state without its tensors' elements.
type stateLayout struct {
	Values  []byte
	Tensors []tensorLayout
}

type tensorLayout struct {
	Names []string // several for a tied tensor
	DType torch.DType
	Shape []int
}

// BroadcastState returns rank 0's state on every rank. The others get new CPU tensors.
func (g *Group) BroadcastState(ctx context.Context, state torch.State) (torch.State, error) {
	if g.Size() == 1 {
		return state, nil
	}
	var layout stateLayout
	if g.Rank() == 0 {
		layout.Values = state.Values
		index := map[*torch.Tensor]int{}
		for _, name := range slices.Sorted(maps.Keys(state.Tensors)) {
			t := state.Tensors[name]
			if _, tied := index[t]; !tied {
				index[t] = len(layout.Tensors)
				layout.Tensors = append(layout.Tensors, tensorLayout{DType: t.DType(), Shape: t.Shape()})
			}
			layout.Tensors[index[t]].Names = append(layout.Tensors[index[t]].Names, name)
		}
	}
	layout, err := BroadcastValue(ctx, g, layout, 0)
	if err != nil {
		return torch.State{}, err
	}
	if g.Rank() != 0 {
		state = torch.State{Values: layout.Values, Tensors: map[string]*torch.Tensor{}}
		for _, s := range layout.Tensors {
			t := torch.Empty(s.Shape, s.DType)
			for _, name := range s.Names {
				state.Tensors[name] = t
			}
		}
	}
	for _, s := range layout.Tensors {
		if t := state.Tensors[s.Names[0]]; t.Numel() > 0 {
			torch.Scope(func() { // as bytes, since no backend carries every dtype
				err = g.Run(ctx, Operation{Kind: native.Broadcast}, t.Detach().To(torch.CPU).Contiguous().Reshape(-1).ViewDType(torch.Uint8))
			})
		}
		if err != nil {
			return torch.State{}, err
		}
	}
	return state, nil
}
