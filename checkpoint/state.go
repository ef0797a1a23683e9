package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// State names the parts of a run. Each is a model or a [Stateful]. A name becomes a file's, so it is
// made of letters, digits, "_", "-" and ".".
type State map[string]any

// Stateful is anything that can be saved, on the terms that [torch.State] gives. Optimizers,
// schedulers, loaders and random states all are.
//
// Rank 0's state is saved, and loaded on every rank. A value that also has a method PerRank() bool,
// which returns true, has each rank's state saved instead.
type Stateful interface {
	State() (torch.State, error)
	LoadState(torch.State) error
}

// PerRank makes each rank save its own state of a model or a [Stateful]. At another world size, rank
// r loads what rank r modulo the old size saved.
func PerRank(part any) Stateful { return perRank{stateful(part)} }

type perRank struct{ Stateful }

func (perRank) PerRank() bool { return true }

func isPerRank(s Stateful) bool {
	marked, ok := s.(interface{ PerRank() bool })
	return ok && marked.PerRank()
}

func stateful(part any) Stateful {
	if s, ok := part.(Stateful); ok {
		return s
	}
	return Model(part)
}

// Model returns what a [State] makes of a model: its parameters and persistent buffers.
func Model(root any) Stateful { return model{root} }

type model struct{ root any }

func (m model) State() (torch.State, error) {
	var tensors map[string]*torch.Tensor
	err := torch.Try(func() { tensors = nn.StateDict(m.root) })
	if err == nil && len(tensors) == 0 {
		err = errors.New("it has no tensors")
	}
	if err != nil {
		return torch.State{}, fmt.Errorf("a %T is neither a model nor Stateful (wrap a plain value in checkpoint.Value): %w", m.root, err)
	}
	return torch.State{Tensors: tensors}, nil
}

func (m model) LoadState(state torch.State) error { return nn.LoadStateDict(m.root, state.Tensors) }

var validName = regexp.MustCompile(`^\w[\w.-]{0,99}$`)

// names returns the parts' names in the order in which all ranks handle them.
func (s State) names() ([]string, error) {
	names := slices.Sorted(maps.Keys(s))
	for _, name := range names {
		if !validName.MatchString(name) || name+valuesSuffix == manifestFile {
			return nil, fmt.Errorf(`%q cannot name a part of a checkpoint: use letters, digits, "_", "-" and ".", and not "manifest"`, name)
		}
	}
	return names, nil
}

// capture asks a part for its state, and checks that it can be written.
func capture(name string, part Stateful) (state torch.State, err error) {
	err = attempt.Do(func() error {
		if state, err = part.State(); err != nil {
			return err
		}
		for key, t := range state.Tensors {
			if t == nil {
				return fmt.Errorf("its tensor %q is nil", key)
			}
			t.DType() // fails if it has been freed
		}
		if len(state.Values) > 0 && !json.Valid(state.Values) {
			return errors.New("its Values are not JSON")
		}
		return nil
	})
	if err != nil {
		return torch.State{}, fmt.Errorf("the state of %q: %w", name, err)
	}
	return state, nil
}

// snapshot returns a function that puts a part back as it is now.
func snapshot(name string, part Stateful) (restore func() error, err error) {
	if wrapped, ok := part.(perRank); ok {
		part = wrapped.Stateful
	}
	if v, ok := part.(interface{ snapshot() (func() error, error) }); ok {
		return v.snapshot()
	}
	old, err := capture(name, part)
	if err == nil {
		err = torch.Try(func() { old = clone(old) })
	}
	return func() error { return part.LoadState(old) }, err
}

// clone copies a state into new CPU tensors, and keeps its ties.
func clone(state torch.State) torch.State {
	copies, tensors := map[*torch.Tensor]*torch.Tensor{}, map[string]*torch.Tensor{}
	for name, t := range state.Tensors {
		if copies[t] == nil {
			copies[t] = torch.Tidy(func() *torch.Tensor { return t.Detach().To(torch.CPU, torch.Arg("copy", true)) })
		}
		tensors[name] = copies[t]
	}
	return torch.State{Tensors: tensors, Values: slices.Clone(state.Values)}
}
