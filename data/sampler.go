package data

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// Sampler chooses the indices of each epoch.
type Sampler interface {
	// Len returns the number of indices in a whole epoch.
	Len() int
	// Indices returns an epoch's indices, from position start on. The result must depend on the
	// arguments alone, since each rank, and a resumed run, works it out for itself.
	Indices(seed uint64, epoch, start int) ([]int, error)
}

func checkStart(epoch, start, length int) error {
	switch {
	case length < 0:
		return fmt.Errorf("a sampler cannot have %d samples", length)
	case epoch < 0:
		return fmt.Errorf("there is no epoch %d: the first is 0", epoch)
	case start < 0 || start > length:
		return fmt.Errorf("cannot start at sample %d of an epoch that has %d", start, length)
	}
	return nil
}

// draw has f fill an epoch's indices, from the generator that PyTorch's DistributedSampler would use.
// f writes straight into the result, as a large data set has room for no second copy.
func draw(count int, seed uint64, epoch int, f func(indices *torch.Tensor, g *torch.Generator)) ([]int, error) {
	if count > maxIndices {
		return nil, fmt.Errorf("the order of %d samples does not fit in memory: use FromStream", count)
	}
	indices := make([]int, count)
	err := torch.Try(func() {
		native.Lend(indices, native.DType(torch.Int64), func(t *native.Tensor) {
			f((*torch.Tensor)(t), torch.NewGenerator(torch.CPU, seed+uint64(epoch)))
		})
	})
	return indices, err
}

// maxIndices keeps a wrong length from ending the process in make.
const maxIndices = 1 << 35

// permute fills out as torch.randperm would.
func permute(out *torch.Tensor, g *torch.Generator) {
	torch.Call("randperm.generator_out", out.Numel(), g, torch.Arg("out", out))
}

// SequentialSampler gives 0 to N-1 in order.
type SequentialSampler struct{ N int }

// Len implements [Sampler].
func (s SequentialSampler) Len() int { return s.N }

// Indices implements [Sampler].
func (s SequentialSampler) Indices(_ uint64, epoch, start int) ([]int, error) {
	if err := checkStart(epoch, start, s.N); err != nil {
		return nil, err
	}
	indices := make([]int, s.N-start)
	for i := range indices {
		indices[i] = start + i
	}
	return indices, nil
}

// RandomSampler gives 0 to N-1 in a new order each epoch. It equals PyTorch's RandomSampler with a
// generator seeded by seed + epoch.
type RandomSampler struct {
	N           int
	Count       int  // the length of an epoch; 0 means N
	Replacement bool // draw each index independently of the others
}

// Len implements [Sampler].
func (s RandomSampler) Len() int {
	if s.Count == 0 {
		return s.N
	}
	return s.Count
}

// Indices implements [Sampler].
func (s RandomSampler) Indices(seed uint64, epoch, start int) ([]int, error) {
	count := s.Len()
	if err := checkStart(epoch, start, count); err != nil || count == 0 {
		return nil, err
	}
	if s.N < 1 {
		return nil, fmt.Errorf("cannot draw %d samples from %d", count, s.N)
	}
	indices, err := draw(count, seed, epoch, s.fill)
	if err != nil {
		return nil, err
	}
	return indices[start:], nil
}

func (s RandomSampler) fill(indices *torch.Tensor, g *torch.Generator) {
	if s.Replacement {
		torch.Call("random_.to", indices, s.N, g)
		return
	}
	rest := indices.Numel() % s.N
	whole := indices.Numel() - rest
	for at := 0; at < whole; at += s.N {
		torch.Scope(func() { permute(indices.Narrow(0, at, s.N), g) })
	}
	if rest > 0 { // PyTorch takes the beginning of one more whole permutation
		all := torch.Empty([]int{s.N}, torch.Int64)
		permute(all, g)
		indices.Narrow(0, whole, rest).CopyInPlace(all.Narrow(0, 0, rest))
	}
}

// WeightedSampler draws each index with a probability in proportion to its weight. It equals
// PyTorch's WeightedRandomSampler with a generator seeded by seed + epoch, but is not limited to 2²⁴
// weights.
type WeightedSampler struct {
	Weights       []float64
	Count         int  // the length of an epoch; 0 means len(Weights)
	NoReplacement bool // draw no index twice in an epoch
}

// Len implements [Sampler].
func (s WeightedSampler) Len() int {
	if s.Count == 0 {
		return len(s.Weights)
	}
	return s.Count
}

// Indices implements [Sampler].
func (s WeightedSampler) Indices(seed uint64, epoch, start int) ([]int, error) {
	count, positive := s.Len(), 0
	if err := checkStart(epoch, start, count); err != nil {
		return nil, err
	}
	for i, weight := range s.Weights {
		if weight < 0 || math.IsNaN(weight) || math.IsInf(weight, 0) {
			return nil, fmt.Errorf("sample %d has weight %v: weights must be finite and not negative", i, weight)
		}
		if weight > 0 {
			positive++
		}
	}
	if positive == 0 {
		return nil, errors.New("a WeightedSampler needs at least one weight above 0")
	}
	if s.NoReplacement && count > positive {
		return nil, fmt.Errorf("cannot draw %d different samples when only %d weights are above 0: lower Count", count, positive)
	}
	indices, err := draw(count, seed, epoch, s.fill)
	if err != nil {
		return nil, err
	}
	return indices[start:], nil
}

// maxCategories is the most that libtorch's multinomial takes, as float32 cannot count further.
const maxCategories = 1 << 24

// fill goes beyond that limit by multinomial's own methods, which float64 does not limit.
func (s WeightedSampler) fill(indices *torch.Tensor, g *torch.Generator) {
	weights, count := torch.FromSlice(s.Weights), indices.Numel()
	switch {
	case len(s.Weights) <= maxCategories:
		indices.CopyInPlace(weights.Multinomial(count, torch.Arg("replacement", !s.NoReplacement), g))
	case s.NoReplacement: // each sample arrives after a random time, at a rate that is its weight
		times := aten.ExponentialInPlace(torch.Empty(weights.Shape(), torch.Float64), g)
		_, first := weights.DivInPlace(times).TopK(count)
		indices.CopyInPlace(first)
	default:
		cumulative := aten.CumSumInPlace(weights, 0)
		cumulative.DivScalarInPlace(cumulative.Select(0, -1).Item())
		const piece = 1 << 20
		for at := 0; at < count; at += piece {
			torch.Scope(func() {
				uniform := torch.Rand([]int{min(piece, count-at)}, torch.Float64, g)
				indices.Narrow(0, at, uniform.Numel()).CopyInPlace(aten.Searchsorted(cumulative, uniform))
			})
		}
	}
}

// DistributedSampler gives one rank its shard of another sampler's order, as PyTorch's does. By
// default the order wraps round until every rank has equally many. A [Loader] does this by itself.
type DistributedSampler struct {
	Sampler         Sampler
	Rank, WorldSize int
	DropLast        bool // make the shards equal by leaving out the last samples
	Unpadded        bool // give each sample once, and let the shards differ by one
}

// Len returns the size of this rank's shard of a whole epoch.
func (s DistributedSampler) Len() int {
	if s.check() != nil {
		return 0
	}
	return s.shardSize(s.Sampler.Len())
}

func (s DistributedSampler) check() error {
	if s.Sampler == nil {
		return errors.New("a DistributedSampler needs a Sampler to divide")
	}
	if s.Rank < 0 || s.Rank >= s.WorldSize {
		return fmt.Errorf("there is no rank %d in a world of size %d", s.Rank, s.WorldSize)
	}
	return nil
}

// shardSize returns how many of n samples this rank gets.
func (s DistributedSampler) shardSize(n int) int {
	switch {
	case s.DropLast:
		return n / s.WorldSize
	case s.Unpadded:
		return ceilDiv(max(0, n-s.Rank), s.WorldSize)
	}
	return ceilDiv(n, s.WorldSize)
}

// position returns where in the epoch this rank's i'th sample from start is. Padding lies past the end.
func (s DistributedSampler) position(start, i int) int { return start + s.Rank + i*s.WorldSize }

// Indices implements [Sampler]. Here start counts the samples of all ranks together, so that it
// means the same at every world size.
func (s DistributedSampler) Indices(seed uint64, epoch, start int) ([]int, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	all, err := s.Sampler.Indices(seed, epoch, 0)
	if err != nil {
		return nil, err
	}
	if err := checkStart(epoch, start, len(all)); err != nil {
		return nil, err
	}
	indices := make([]int, s.shardSize(len(all)-start))
	for i := range indices {
		indices[i] = all[s.position(start, i)%len(all)]
	}
	return indices, nil
}

// BatchSampler groups another sampler's indices. A [Loader] does this by itself.
type BatchSampler struct {
	Sampler  Sampler
	Size     int
	DropLast bool // leave out a short last batch
}

// Batches returns an epoch's batches, from sample start on.
func (s BatchSampler) Batches(seed uint64, epoch, start int) ([][]int, error) {
	if s.Sampler == nil || s.Size < 1 {
		return nil, fmt.Errorf("a BatchSampler needs a Sampler and a Size of at least 1, but has %T and %d", s.Sampler, s.Size)
	}
	indices, err := s.Sampler.Indices(seed, epoch, start)
	if err != nil {
		return nil, err
	}
	if s.DropLast {
		indices = indices[:len(indices)-len(indices)%s.Size]
	}
	return slices.Collect(slices.Chunk(indices, s.Size)), nil
}

func ceilDiv(n, by int) int {
	if n <= 0 {
		return 0
	}
	return (n-1)/by + 1
}
