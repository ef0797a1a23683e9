// Package part is how the Accelerator tells package checkpoint more about a part of a run than its
// state does.
package part

import (
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/torch"
)

// Managed is a part as an Accelerator's strategy would have it saved and loaded.
type Managed struct {
	Wrapper
	Origin *Origin // nil leaves it to the store
	Save   func() (torch.State, error)
	Load   func(torch.State) error
	// Plain means that Save gives the subject's own live tensors, so that a load may write straight to them.
	Plain bool
	// Around, if set, must surround such writes.
	Around func(write func()) error
	// Regrouped, if set, is called on every rank after a load has given an optimizer more groups.
	Regrouped func() error
	// Grow, if set, is told the keys that a checkpoint has for the part before anything is loaded. If it returns true,
	// the part has more tensors from now on, and the load ends with [ErrGrown].
	Grow func(keys []string) bool

	// Stage means that each rank has a different piece of the whole, so that it is saved for each
	// rank, and fits no other number of them.
	Stage bool
	// MayBeShared lets a stage load what rank 0 saved for all.
	MayBeShared bool
}

// ErrGrown asks for a load to be made again, with the parts as they are now.
var ErrGrown = errors.New("a part has more tensors than it had")

// State calls Save.
func (m *Managed) State() (torch.State, error) { return m.Save() }

// LoadState calls Load.
func (m *Managed) LoadState(state torch.State) error { return m.Load(state) }

// PerRank reports whether each rank's state is saved.
func (m *Managed) PerRank() bool { return m.Stage }

// IsPerRank reports whether each rank has a state of its own of a part.
func IsPerRank(p any) bool {
	marked, ok := p.(interface{ PerRank() bool })
	return ok && marked.PerRank()
}

// OtherRanks is the error for stages that another number of ranks saved.
func OtherRanks(location string, saved, present int) error {
	return fmt.Errorf("%s was saved with a world size of %d, and this job's is %d: under a model-parallel strategy each rank has its own "+
		"piece of the model, so resume on as many ranks as saved it", location, saved, present)
}

// Wrapper is embedded in a part that stands for another.
type Wrapper struct{ Subject any }

func (w Wrapper) subject() any { return w.Subject }

// SubjectOf returns the model, state dict or other value inside any wrappers.
func SubjectOf(p any) any {
	if w, ok := p.(interface{ subject() any }); ok {
		return SubjectOf(w.subject())
	}
	return p
}

// FrozenSuffix ends the name of the part that has the digests of what gallop.Trainable leaves out.
const FrozenSuffix = ".frozen"
