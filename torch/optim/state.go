package optim

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// savedSettings names no parameter, so ranks that hold different shards save the same one.
type savedSettings struct {
	Optimizer string  `json:"optimizer"`
	Groups    []Group `json:"groups"`
}

// State returns the groups' settings, and the live state of each parameter that has had a gradient.
// The keys are "<parameter name>.<slot>", with PyTorch's names for the slots.
func (o *Standard) State() (torch.State, error) {
	saved := savedSettings{Optimizer: o.name}
	tensors := map[string]*torch.Tensor{}
	for _, g := range o.groups {
		saved.Groups = append(saved.Groups, *g)
		for _, p := range g.Params {
			if r := o.records[p.Name]; r != nil {
				for slot, t := range r.slots {
					tensors[p.Name+"."+slot] = t
				}
			}
		}
	}
	values, err := json.Marshal(saved)
	if err != nil {
		return torch.State{}, fmt.Errorf("saving %s's settings: %w", o.name, err)
	}
	return torch.State{Tensors: tensors, Values: values}, nil
}

// LoadState replaces the groups' settings, learning rates included, and all state. The state must
// come from the same kind of optimizer with as many groups, and hold only parameters of this one.
// It is copied to each parameter's device and dtype, except for tensors that are the optimizer's own.
func (o *Standard) LoadState(state torch.State) error {
	groups, err := o.readSettings(state.Values)
	var records map[string]*record
	if err == nil {
		// Copies belong to the scope until all are made, so a failure leaves none behind.
		err = torch.Try(func() { torch.Scope(func() { records = o.readSlots(state.Tensors) }) })
	}
	if err != nil {
		return fmt.Errorf("loading %s's state: %w", o.name, err)
	}
	for i, g := range o.groups {
		groups[i].Params = g.Params
		*g = groups[i]
	}
	o.records = records // an earlier State may still hold the old tensors
	return nil
}

func (o *Standard) readSettings(values json.RawMessage) ([]Group, error) {
	var saved savedSettings
	if err := decodeStrictly(values, &saved); err != nil {
		return nil, err
	}
	if saved.Optimizer != o.name {
		return nil, fmt.Errorf("it was saved by %q", saved.Optimizer)
	}
	if len(saved.Groups) != len(o.groups) {
		return nil, errGroupCount(len(saved.Groups), len(o.groups))
	}
	for i, g := range saved.Groups {
		if err := g.check(); err != nil {
			return nil, fmt.Errorf("group %d: %w", i, err)
		}
	}
	return saved.Groups, nil
}

func (o *Standard) readSlots(tensors map[string]*torch.Tensor) map[string]*record {
	params := map[string]*torch.Tensor{}
	for _, p := range Parameters(o) {
		params[p.Name] = p.Tensor
	}
	records := map[string]*record{}
	for _, key := range slices.Sorted(maps.Keys(tensors)) {
		dot := strings.LastIndexByte(key, '.')
		name, slot := key[:max(dot, 0)], key[dot+1:]
		switch {
		case params[name] == nil:
			native.Fail("%q belongs to none of this optimizer's parameters", key)
		case !slices.Contains(o.required, slot) && !slices.Contains(o.optional, slot):
			native.Fail("%q: this optimizer has no slot %q", key, slot)
		case records[name] == nil:
			records[name] = &record{slots: slots{}}
			for _, needed := range o.required {
				if _, ok := tensors[name+"."+needed]; !ok {
					native.Fail("%q is missing", name+"."+needed)
				}
			}
		}
		if own := o.records[name]; own != nil && own.slots[slot] == tensors[key] && tensors[key] != nil {
			records[name].slots[slot] = tensors[key]
			continue
		}
		records[name].slots[slot] = copySlot(key, tensors[key], params[name], slot == stepSlot)
	}
	for _, r := range records {
		for _, t := range r.slots {
			t.Keep()
		}
	}
	return records
}

func copySlot(key string, saved, param *torch.Tensor, isCount bool) *torch.Tensor {
	switch {
	case saved == nil:
		native.Fail("%q is nil", key)
	case isCount:
		if saved.Numel() == 1 {
			if count := saved.Item(); count >= 0 && count < math.MaxFloat32 {
				return torch.FromScalar(float32(count))
			}
		}
		native.Fail("%q is not a count of steps", key)
	case !slices.Equal(saved.Shape(), param.Shape()):
		native.Fail("%q has shape %v, but its parameter has shape %v", key, saved.Shape(), param.Shape())
	}
	return param.EmptyLike().CopyInPlace(saved.Detach().ToDense())
}

func errGroupCount(saved, have int) error {
	return fmt.Errorf("it has %d parameter groups, but the optimizer has %d: add the same groups before loading", saved, have)
}

func decodeStrictly(values json.RawMessage, target any) error {
	if len(values) == 0 {
		return errors.New("it has no settings")
	}
	decoder := json.NewDecoder(bytes.NewReader(values))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(target); err != nil {
		return fmt.Errorf("reading its settings: %w", err)
	}
	return nil
}
