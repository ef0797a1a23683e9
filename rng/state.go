package rng

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// State is the position of a Go source and of each device's generator. States compare with ==, and
// serialise as JSON: an object with base64 bytes under "go", "cpu", "cuda:0" and so on. A device's
// bytes are those of PyTorch's get_rng_state. The zero State cannot be restored.
type State struct {
	encoded string // JSON with sorted keys, so that equal positions are equal strings
}

// parts is a State's bytes, by device name or goPart.
type parts map[string][]byte

const goPart = "go"

func (p parts) state() State {
	encoded, _ := json.Marshal(p) // cannot fail for this type
	return State{string(encoded)}
}

func (s State) parts() (p parts) {
	_ = json.Unmarshal([]byte(s.encoded), &p) // fails only for the zero State, which has none
	return p
}

// MarshalJSON implements [json.Marshaler].
func (s State) MarshalJSON() ([]byte, error) {
	if s == (State{}) {
		return []byte("null"), nil
	}
	return []byte(s.encoded), nil
}

// UnmarshalJSON implements [json.Unmarshaler].
func (s *State) UnmarshalJSON(text []byte) error {
	var p parts
	if err := json.Unmarshal(text, &p); err != nil {
		return fmt.Errorf("this is not a random state: %w", err)
	}
	if p == nil {
		return nil
	}
	if _, _, err := p.split(); err != nil {
		return err
	}
	*s = p.state()
	return nil
}

// split checks what can be checked without the devices.
func (p parts) split() (pcg rand.PCG, devices map[torch.Device][]byte, err error) {
	if p[goPart] == nil || p["cpu"] == nil {
		return pcg, nil, errors.New(`this is not a random state: it needs both a "go" and a "cpu" part`)
	}
	if err := pcg.UnmarshalBinary(p[goPart]); err != nil {
		return pcg, nil, fmt.Errorf("the random state of the Go source is damaged: %w", err)
	}
	devices = map[torch.Device][]byte{}
	for name, bytes := range p {
		if name == goPart {
			continue
		}
		device, err := torch.ParseDevice(name)
		if err != nil || device.String() != name {
			return pcg, nil, fmt.Errorf("this is not a random state: it has a part named %q", name)
		}
		devices[device] = bytes
	}
	return pcg, devices, nil
}

// Capture returns the state of the [Default] generator.
func Capture() State { return process.capture().state() }

// Restore returns the [Default] generator to a state, or changes nothing if it cannot.
//
// A state from a machine with a GPU is an error on one with no GPU of that kind. Otherwise the
// machines may differ: a GPU that only one of them has is left out.
func Restore(state State) error { return process.restore(state.parts()) }

func (g *Generator) capture() parts {
	pcg, p := g.source.get(), parts{}
	p[goPart], _ = pcg.MarshalBinary() // cannot fail
	for device, generator := range g.devices() {
		p[device.String()] = generator.State()
	}
	return p
}

func (g *Generator) restore(p parts) (err error) {
	if thrown := torch.Try(func() { err = g.set(p) }); thrown != nil {
		err = thrown
	}
	if err != nil {
		return fmt.Errorf("restoring random state: %w", err)
	}
	return nil
}

func (g *Generator) set(p parts) error {
	pcg, saved, err := p.split()
	if err != nil {
		return err
	}
	here, kinds := g.devices(), map[string]bool{}
	for device := range here {
		kinds[device.Type()] = true
	}
	devices := slices.Sorted(maps.Keys(saved))
	for _, device := range devices {
		if !kinds[device.Type()] {
			return fmt.Errorf("it includes the generator of %s, and there is no %s device here: use a machine that has one, or seed afresh", device, device.Type())
		}
	}
	before := g.capture()
	for _, device := range devices {
		if here[device] == nil {
			continue
		}
		if err := here[device].SetState(saved[device]); err != nil {
			for device, generator := range here {
				_ = generator.SetState(before[device.String()]) // its own state of a moment ago
			}
			return fmt.Errorf("the %s generator's part is damaged: %w", device, err)
		}
	}
	g.source.set(pcg)
	return nil
}

// State returns the generator's position for a checkpoint. Its Values are a [State] as JSON.
func (g *Generator) State() (state torch.State, err error) {
	err = torch.Try(func() { state.Values = json.RawMessage(g.capture().state().encoded) })
	return state, err
}

// LoadState returns the generator to a saved position, as [Restore] does.
func (g *Generator) LoadState(saved torch.State) error {
	var state State
	if err := decode(saved, &state); err != nil {
		return err
	}
	return g.restore(state.parts())
}

func decode(saved torch.State, target any) error {
	if len(saved.Tensors) > 0 {
		return errors.New("loading random state: this state has tensors, so it belongs to something else")
	}
	if err := json.Unmarshal(saved.Values, target); err != nil {
		return fmt.Errorf("loading random state: %w", err)
	}
	return nil
}
