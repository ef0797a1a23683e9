package data

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
)

// Source is what a [Loader] reads batches of type B from. [FromTensors], [FromDataset] and
// [FromStream] make one.
type Source[B any] interface{ reader() reader[B] }

// reader is a source with its sample type hidden.
type reader[B any] struct {
	err     error // why it cannot be used
	length  int   // or unknownLength, for a stream
	perRank bool  // the source gives each rank samples of its own
	steps   func(context.Context, plan) iter.Seq2[step[B], error]

	identity string // a stream's
}

const unknownLength = -1

//nolint:unused // called through Source, which the linter misses for a generic type
func (r reader[B]) reader() reader[B] { return r }

// plan is the part of an epoch that a loop has before it.
type plan struct {
	Config
	epoch, start int
	order        order
	bookmark     bookmark // at or before start
}

// step is one batch on each rank.
type step[B any] struct {
	load func(context.Context) (B, error) // nil if there is nothing for this rank
	end  int                              // the position once it has been handed out

	bookmark bookmark // the last one before end
}

// FromDataset returns a source that fetches samples one at a time and joins them with collate.
// Workers call collate at the same time, each in a scope.
//
// A nil collate means [Stack], as in FromDataset[Batch](dataset, nil). With it, a subset or a split
// of [Tensors] is still fetched a whole batch at a time.
func FromDataset[B, T any](dataset Dataset[T], collate func([]T) (B, error)) Source[B] {
	if dataset == nil {
		return reader[B]{err: errors.New("the dataset is nil")}
	}
	d := indexed[B, T]{dataset: dataset, collate: collate}
	if collate == nil {
		d.collate = Stack[B, T]
		d.whole, _ = any(wholeBatches(dataset)).(func([]int) B)
	}
	length := dataset.Len()
	if length < 0 {
		return reader[B]{err: fmt.Errorf("the dataset says that it has %d samples: use FromStream if the number is not known", length)}
	}
	return reader[B]{length: length, steps: d.steps}
}

type indexed[B, T any] struct {
	dataset Dataset[T]
	collate func([]T) (B, error)
	whole   func(indices []int) B
}

func (d indexed[B, T]) steps(_ context.Context, p plan) iter.Seq2[step[B], error] {
	return func(yield func(step[B], error) bool) {
		left := p.order.length - p.start
		shardSize := p.shard().shardSize(left)
		for i := range p.stepsIn(left) {
			first := i * p.BatchSize
			s := step[B]{end: min(p.order.length, p.start+(first+p.BatchSize)*p.WorldSize)}
			if size := min(p.BatchSize, shardSize-first); size > 0 {
				s.load = func(ctx context.Context) (B, error) { return d.load(ctx, &p, first, size) }
			}
			if !yield(s, nil) {
				return
			}
		}
	}
}

func (d indexed[B, T]) load(ctx context.Context, p *plan, first, size int) (batch B, err error) {
	shard, indices := p.shard(), make([]int, size)
	for i := range indices {
		indices[i] = p.order.index(shard.position(p.start, first+i))
	}
	if d.whole != nil {
		return d.whole(indices), nil
	}
	samples := make([]T, size)
	for i, index := range indices {
		if ctx.Err() != nil {
			return batch, context.Cause(ctx)
		}
		random := sampleRandom(*p.Seed, p.epoch, 0, shard.position(p.start, first+i))
		if err := catch(func() (err error) {
			samples[i], err = d.dataset.Get(ctx, index, random)
			return err
		}); err != nil {
			return batch, &SampleError{index, err}
		}
	}
	return join(d.collate, samples, indices)
}

func join[B, T any](collate func([]T) (B, error), samples []T, indices []int) (batch B, err error) {
	if err = catch(func() (err error) {
		batch, err = collate(samples)
		return err
	}); err == nil {
		return batch, nil
	}
	if row, ok := errors.AsType[*rowError](err); ok && row.row < len(indices) {
		return batch, &SampleError{indices[row.row], err}
	}
	return batch, fmt.Errorf("collating samples %v: %w", indices, err)
}

// sampleRandom returns one sample's own source. Most samples never draw, so it is keyed on first use.
func sampleRandom(seed uint64, epoch, shard, position int) *rand.Rand {
	return rand.New(&lazySource{key: [4]uint64{seed, uint64(epoch), uint64(shard), uint64(position)}})
}

type lazySource struct {
	key    [4]uint64
	source *rand.ChaCha8
}

func (s *lazySource) Uint64() uint64 {
	if s.source == nil {
		var key [32]byte
		for i, word := range s.key {
			binary.LittleEndian.PutUint64(key[8*i:], word)
		}
		s.source = rand.NewChaCha8(key)
	}
	return s.source.Uint64()
}
