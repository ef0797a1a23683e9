package rng

import (
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// Generator is a Go source, whose methods it has, and a libtorch generator for each device.
type Generator struct {
	*rand.Rand
	source  *source
	devices func() map[torch.Device]*torch.Generator
}

func newGenerator(seed uint64, forDevice func(torch.Device) *torch.Generator) *Generator {
	s := &source{pcg: pcgFor(seed)}
	return &Generator{rand.New(s), s, sync.OnceValue(func() map[torch.Device]*torch.Generator {
		devices := map[torch.Device]*torch.Generator{torch.CPU: forDevice(torch.CPU)}
		for i := range cuda.DeviceCount() {
			devices[torch.CUDA(i)] = forDevice(torch.CUDA(i))
		}
		if best, _ := cuda.Choose(0); best == torch.MPS {
			devices[torch.MPS] = forDevice(torch.MPS)
		}
		return devices
	})}
}

var process = newGenerator(0, torch.DefaultGenerator)

// Default returns the process's generator, which operators use when they are given none.
func Default() *Generator { return process }

// New returns a generator that shares nothing with any other. It draws what [Default] would draw
// after Seed(seed).
func New(seed uint64) *Generator {
	return newGenerator(seed, func(device torch.Device) *torch.Generator { return torch.NewGenerator(device, seed) })
}

// Torch returns the generator for a device, to pass to an operator. It panics with a
// [*torch.Error] if this machine has no such device.
func (g *Generator) Torch(device torch.Device) *torch.Generator {
	found := g.devices()[device]
	if found == nil {
		native.Fail("there is no generator for %s: this machine or this libtorch has no such device", device)
	}
	return found
}

// Seed seeds the [Default] generator: its Go source, and every device's generator as
// torch.manual_seed does.
func Seed(seed uint64) {
	torch.ManualSeed(seed)
	process.source.set(pcgFor(seed))
}

// Derive returns the seed of a rank's own stream, which begins at a step of a run. Unlike
// seed + rank, it does not give rank 1 of one run the stream of rank 0 of the next.
func Derive(seed uint64, rank, step int) uint64 { return mix("rank", seed, uint64(rank), uint64(step)) }

// mix is part of what a seed means: changing it changes every seeded run.
func mix(label string, words ...uint64) uint64 {
	message := []byte(label)
	for _, word := range words {
		message = binary.LittleEndian.AppendUint64(message, word)
	}
	sum := sha256.Sum256(message)
	return binary.LittleEndian.Uint64(sum[:])
}

func pcgFor(seed uint64) rand.PCG { return *rand.NewPCG(mix("go", seed, 0), mix("go", seed, 1)) }

// source is a PCG that goroutines may share.
type source struct {
	mu  sync.Mutex
	pcg rand.PCG
}

func (s *source) Uint64() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pcg.Uint64()
}

func (s *source) get() rand.PCG {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pcg
}

func (s *source) set(pcg rand.PCG) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pcg = pcg
}
