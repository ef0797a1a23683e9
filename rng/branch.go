package rng

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gallop-ml/gallop/torch"
)

// States is a set of named random streams, for [Branch]. Its keys are fixed when it is made.
type States struct {
	mu      sync.Mutex
	states  map[string]State
	running map[string]bool
}

// NewStates returns one stream for each key. Each depends on the seed and its own key alone, so
// adding a key does not change the others.
func NewStates(seed uint64, keys ...string) *States {
	s := &States{states: map[string]State{}, running: map[string]bool{}}
	for _, key := range keys {
		s.states[key] = New(mix("stream "+key, seed)).capture().state()
	}
	return s
}

// Keys returns the streams' names, sorted.
func (s *States) Keys() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.keys()
}

func (s *States) keys() []string { return slices.Sorted(maps.Keys(s.states)) }

// idle fails unless the stream exists and no branch is drawing from it.
func (s *States) idle(key string) error {
	if _, ok := s.states[key]; !ok {
		return fmt.Errorf("there is no random stream %q: the keys are %q, as given to NewStates", key, s.keys())
	}
	if s.running[key] {
		return fmt.Errorf("the random stream %q is in use: wait until its Branch has returned", key)
	}
	return nil
}

// Get returns a stream's position.
func (s *States) Get(key string) (State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.idle(key); err != nil {
		return State{}, err
	}
	return s.states[key], nil
}

// Set moves a stream to a position.
func (s *States) Set(key string, state State) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.accepts(key, state); err != nil {
		return err
	}
	s.states[key] = state
	return nil
}

func (s *States) accepts(key string, state State) error {
	if err := s.idle(key); err != nil {
		return err
	}
	if err := New(0).restore(state.parts()); err != nil {
		return fmt.Errorf("random stream %q: %w", key, err)
	}
	return nil
}

// State returns the streams' positions for a checkpoint. It is an error inside a [Branch].
func (s *States) State() (torch.State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.running {
		return torch.State{}, s.idle(key)
	}
	values, err := json.Marshal(s.states)
	return torch.State{Values: values}, err
}

// LoadState returns every stream to a saved position. The keys must be the same.
func (s *States) LoadState(saved torch.State) error {
	var states map[string]State
	if err := decode(saved, &states); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := slices.Sorted(maps.Keys(states))
	if !slices.Equal(keys, s.keys()) {
		return fmt.Errorf("the saved random streams are %q, but these are %q", keys, s.keys())
	}
	for _, key := range keys {
		if err := s.accepts(key, states[key]); err != nil {
			return err
		}
	}
	s.states = states
	return nil
}

// Branch runs f with the [Default] generator on the stream named key. Afterwards, also if f panics,
// the stream keeps its progress and the default generator is back where it was. Branches on
// different keys nest. If enabled is false, f runs on the default generator as it is.
//
// The default generator is the whole process's, so no other goroutine should draw from it meanwhile.
func Branch(states *States, key string, enabled bool, f func()) (err error) {
	if !enabled {
		f()
		return nil
	}
	if states == nil {
		return errors.New("cannot branch from nil States: make them with NewStates")
	}
	outer, err := states.enter(key)
	if err != nil {
		return err
	}
	defer func() { err = states.leave(key, outer) }()
	f()
	return nil
}

func (s *States) enter(key string) (outer parts, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.idle(key); err != nil {
		return nil, err
	}
	outer = process.capture()
	if err := Restore(s.states[key]); err != nil {
		return nil, err
	}
	s.running[key] = true
	return outer, nil
}

func (s *States) leave(key string, outer parts) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.states[key] = Capture()
	delete(s.running, key)
	return process.restore(outer)
}
