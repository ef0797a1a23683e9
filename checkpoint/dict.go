package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// dict is a part made of tensors that are in no struct. A load copies into them.
type dict struct {
	part.Wrapper
	named   *[]torch.NamedTensor      // either this
	entries *map[string]*torch.Tensor // or this
	// fixed means that the program cannot see a new slice or map, so that an empty one cannot be filled.
	fixed bool
}

const loneKey = "tensor"

func asDict(subject any) (dict, bool) {
	d, ok := dictOf(subject)
	d.Subject = subject
	return d, ok
}

func dictOf(subject any) (dict, bool) {
	switch p := subject.(type) {
	case map[string]*torch.Tensor:
		return dict{entries: &p, fixed: p == nil}, true
	case *map[string]*torch.Tensor:
		return dict{entries: p}, p != nil
	case []torch.NamedTensor:
		return dict{named: &p, fixed: true}, true
	case *[]torch.NamedTensor:
		return dict{named: p}, p != nil
	case *torch.Tensor:
		return dict{named: &[]torch.NamedTensor{{Name: loneKey, Tensor: p}}, fixed: true}, true
	}
	return dict{}, false
}

func (d dict) tensors() (map[string]*torch.Tensor, error) {
	tensors := map[string]*torch.Tensor{}
	if d.entries != nil {
		maps.Copy(tensors, *d.entries)
	} else {
		for _, t := range *d.named {
			if _, taken := tensors[t.Name]; taken {
				return nil, fmt.Errorf("two tensors are called %q: give each model's a prefix with optim.Prefixed", t.Name)
			}
			tensors[t.Name] = t.Tensor
		}
	}
	for key, t := range tensors {
		if t == nil {
			return nil, fmt.Errorf("its tensor %q is nil", key)
		}
	}
	if len(tensors) == 0 && d.fixed {
		return nil, errors.New("it has no tensors: if it gets some later, give a pointer to it")
	}
	return tensors, nil
}

func (d dict) State() (torch.State, error) {
	tensors, err := d.tensors()
	return torch.State{Tensors: tensors}, err
}

func (d dict) LoadState(state torch.State) error {
	tensors, err := d.tensors()
	if err != nil {
		return err
	}
	if len(tensors) == 0 {
		return torch.Try(func() { d.fill(clone(state).Tensors) })
	}
	return nn.LoadStateDict(&stateDict{tensors}, state.Tensors)
}

// stateDict shows tensors as a model. Errors quote its name.
type stateDict struct {
	Tensors map[string]*torch.Tensor `nn:",inline,buffer"`
}

func (d dict) fill(tensors map[string]*torch.Tensor) {
	if d.entries != nil && *d.entries == nil {
		*d.entries = map[string]*torch.Tensor{}
	}
	for _, key := range slices.Sorted(maps.Keys(tensors)) {
		t := tensors[key].Keep()
		if d.entries != nil {
			(*d.entries)[key] = t
		} else {
			*d.named = append(*d.named, torch.NamedTensor{Name: key, Tensor: t})
		}
	}
}

// empty undoes fill.
func (d dict) empty() error {
	if d.entries != nil {
		clear(*d.entries)
	} else {
		*d.named = (*d.named)[:0]
	}
	return nil
}
