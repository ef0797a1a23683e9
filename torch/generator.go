package torch

import "github.com/gallop-ml/gallop/internal/native"

// Generator is a stream of random numbers. As an [Option], it makes a random operator draw from it
// instead of its device's default one. Goroutines that each have their own get repeatable results.
type Generator struct{ object *native.Object }

var (
	newGenerator      = native.NewFunc("generator.new")
	defaultGenerator  = native.NewFunc("generator.default")
	seedGenerators    = native.NewFunc("generator.seed_all")
	seedGenerator     = native.NewFunc("generator.seed")
	generatorState    = native.NewFunc("generator.state")
	setGeneratorState = native.NewFunc("generator.set_state")
)

// NewGenerator returns a generator for tensors on a device.
func NewGenerator(device Device, seed uint64) *Generator {
	return &Generator{newGenerator.Call(device, seed).Object(0)}
}

// DefaultGenerator returns the generator that a device's operators use when given none.
func DefaultGenerator(device Device) *Generator {
	return &Generator{defaultGenerator.Call(device).Object(0)}
}

// ManualSeed seeds the default generator of every device, as torch.manual_seed does. A program usually
// wants rng.Seed, which calls this and seeds Go's source too.
func ManualSeed(seed uint64) { seedGenerators.Call(seed) }

func (g *Generator) native() *native.Object {
	if g == nil {
		return nil
	}
	return g.object
}

// InitialSeed returns what g was last seeded with. It is a part of g's state.
func (g *Generator) InitialSeed() uint64 { return uint64(initialSeed.Call(g).Int(0)) }

var initialSeed = native.NewFunc("generator.initial_seed")

// Seed starts the stream again from a seed.
func (g *Generator) Seed(seed uint64) { seedGenerator.Call(g, seed) }

// State returns the stream's position as the bytes that PyTorch's get_state gives.
func (g *Generator) State() []byte {
	state := (*Tensor)(generatorState.Call(g).Tensor(0))
	defer state.Free()
	return ToSlice[byte](state)
}

// SetState returns the stream to a position that [Generator.State] or PyTorch gave.
func (g *Generator) SetState(state []byte) error {
	return Try(func() { Scope(func() { setGeneratorState.Call(g, FromSlice(state)) }) })
}
