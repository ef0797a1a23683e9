package data

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sort"
)

// Dataset is a set of samples that can be fetched by index.
type Dataset[T any] interface {
	// Len returns the number of samples, which must not change while a loader uses the dataset.
	Len() int
	// Get returns one sample. Workers call it at the same time, each in a scope, so a tensor that
	// it makes and caches needs Keep.
	//
	// random is this sample's own source, for augmentation. Its draws depend on the seed, the epoch
	// and the sample's place in the epoch, and not on the workers, the ranks or a resume.
	Get(ctx context.Context, index int, random *rand.Rand) (T, error)
}

// Slice is a [Dataset] of Go values in memory.
type Slice[T any] []T

// Len implements [Dataset].
func (s Slice[T]) Len() int { return len(s) }

// Get implements [Dataset].
func (s Slice[T]) Get(_ context.Context, index int, _ *rand.Rand) (sample T, err error) {
	if err := checkIndex(index, len(s)); err != nil {
		return sample, err
	}
	return s[index], nil
}

func checkIndex(index, length int) error {
	if index < 0 || index >= length {
		return fmt.Errorf("index %d is outside a dataset of %d samples", index, length)
	}
	return nil
}

// Subset returns the samples of a dataset at these indices.
func Subset[T any](dataset Dataset[T], indices []int) (Dataset[T], error) {
	length := dataset.Len()
	for _, index := range indices {
		if err := checkIndex(index, length); err != nil {
			return nil, fmt.Errorf("making a subset: %w", err)
		}
	}
	return subset[T]{dataset, slices.Clone(indices)}, nil
}

type subset[T any] struct {
	of      Dataset[T]
	indices []int
}

func (s subset[T]) Len() int { return len(s.indices) }

func (s subset[T]) Get(ctx context.Context, index int, random *rand.Rand) (sample T, err error) {
	if err := checkIndex(index, len(s.indices)); err != nil {
		return sample, err
	}
	return s.of.Get(ctx, s.indices[index], random)
}

// wholeBatches returns a function that fetches many samples at once, already stacked, or nil if the
// dataset has no such path.
func wholeBatches[T any](dataset Dataset[T]) func(indices []int) T {
	switch dataset := dataset.(type) {
	case *Tensors[T]:
		return dataset.rows
	case subset[T]:
		if fetch := wholeBatches(dataset.of); fetch != nil {
			return func(indices []int) T {
				outer := make([]int, len(indices))
				for i, index := range indices {
					outer[i] = dataset.indices[index]
				}
				return fetch(outer)
			}
		}
	}
	return nil
}

// Split divides a dataset at random, as PyTorch's random_split does with a generator of this seed.
// Sizes are either counts that add up to its length, or fractions that add up to 1. Every rank must
// pass the same seed: use the run's.
func Split[T any, S int | float64](dataset Dataset[T], seed uint64, sizes ...S) ([]Dataset[T], error) {
	length := dataset.Len()
	counts, err := splitCounts(length, sizes)
	if err != nil {
		return nil, err
	}
	order, err := draw(length, seed, 0, permute)
	if err != nil {
		return nil, fmt.Errorf("splitting a dataset: %w", err)
	}
	parts := make([]Dataset[T], len(counts))
	for i, count := range counts {
		parts[i] = subset[T]{dataset, order[:count]}
		order = order[count:]
	}
	return parts, nil
}

func splitCounts[S int | float64](length int, sizes []S) ([]int, error) {
	_, fractions := any(sizes).([]float64)
	counts := make([]int, len(sizes))
	sum := 0.0
	rest := length // what rounding down leaves over
	for i, size := range sizes {
		if size < 0 || math.IsNaN(float64(size)) {
			return nil, fmt.Errorf("cannot split off a part of size %v", size)
		}
		counts[i] = int(size)
		if fractions {
			counts[i] = int(float64(length) * float64(size))
		}
		sum += float64(size)
		rest -= counts[i]
	}
	if fractions && (math.Abs(sum-1) > 1e-9 || rest < 0) || !fractions && sum != float64(length) {
		return nil, fmt.Errorf("cannot split %d samples into %v: give counts that add up to %[1]d, or fractions that add up to 1", length, sizes)
	}
	for i := range rest {
		counts[i%len(counts)]++
	}
	return counts, nil
}

// Concat returns the samples of each dataset in turn.
func Concat[T any](datasets ...Dataset[T]) Dataset[T] {
	c := concatenation[T]{slices.Clone(datasets), make([]int, len(datasets)+1)}
	for i, dataset := range datasets {
		c.starts[i+1] = c.starts[i] + dataset.Len()
	}
	return c
}

type concatenation[T any] struct {
	parts  []Dataset[T]
	starts []int // of each part, and then the total
}

func (c concatenation[T]) Len() int { return c.starts[len(c.parts)] }

func (c concatenation[T]) Get(ctx context.Context, index int, random *rand.Rand) (sample T, err error) {
	if err := checkIndex(index, c.Len()); err != nil {
		return sample, err
	}
	part := sort.SearchInts(c.starts, index+1) - 1
	return c.parts[part].Get(ctx, index-c.starts[part], random)
}
