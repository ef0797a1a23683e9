package data

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
)

// Stream describes samples that can only be read in order. Streams are never padded, so ranks may
// get different numbers of batches: see [Loader.Windows].
type Stream[T any] struct {
	// Read gives one epoch's samples, and must give the same ones whenever its [Pass] is the same.
	// Each loop calls it anew, on a goroutine of its own if the loader has workers. It should end
	// when ctx does.
	Read func(ctx context.Context, pass Pass) iter.Seq2[T, error]
	// Sharding says who divides the samples among the ranks. It must be set.
	Sharding Sharding
	// Seeks promises that Read begins at Pass.Start. Otherwise the loader goes on from the middle
	// of an epoch by reading the samples before that point and throwing them away.
	Seeks bool
}

// Sharding says who divides a [Stream] among the ranks.
type Sharding int

const (
	// ByLoader means that Read gives every rank all the samples, and the loader keeps this rank's.
	ByLoader Sharding = iota + 1
	// BySource means that Read gives only this rank's samples. Such a stream can resume in the
	// middle of an epoch only at the world size that it was saved at.
	BySource
)

// Pass tells a [Stream] what to read.
type Pass struct {
	Seed            uint64
	Epoch           int
	Rank, WorldSize int // 0 and 1, unless the sharding is [BySource]
	Start           int // how many samples to skip; 0, unless the stream seeks
}

// Random returns a source for the sample at this place in the pass, counted from the beginning of
// the epoch. Its draws are the same after a resume, and new in the next epoch.
func (p Pass) Random(sample int) *rand.Rand { return sampleRandom(p.Seed, p.Epoch, p.Rank, sample) }

// FromStream returns a source that reads a stream and joins its samples with collate, which workers
// call at the same time, each in a scope. A nil collate means [Stack]. A sample must not change
// once the stream has yielded it.
func FromStream[B, T any](stream Stream[T], collate func([]T) (B, error)) Source[B] {
	if stream.Read == nil {
		return reader[B]{err: errors.New("the stream has no Read function")}
	}
	if stream.Sharding != ByLoader && stream.Sharding != BySource {
		return reader[B]{err: errors.New("the stream does not say who divides it among the ranks: set Sharding to data.ByLoader or data.BySource")}
	}
	if collate == nil {
		collate = Stack[B, T]
	}
	return reader[B]{length: unknownLength, perRank: stream.Sharding == BySource, steps: streamed[B, T]{stream, collate}.steps}
}

type streamed[B, T any] struct {
	Stream[T]
	collate func([]T) (B, error)
}

func (s streamed[B, T]) steps(ctx context.Context, p plan) iter.Seq2[step[B], error] {
	pass := Pass{Seed: *p.Seed, Epoch: p.epoch, WorldSize: 1}
	rank, ranks := p.Rank, p.WorldSize
	if s.Sharding == BySource {
		pass.Rank, pass.WorldSize = p.Rank, p.WorldSize
		rank, ranks = 0, 1 // the loader keeps all that it is given
	}
	if s.Seeks {
		pass.Start = p.start
	}
	return func(yield func(step[B], error) bool) {
		var samples []T
		var positions []int
		read := pass.Start   // the position of the next sample
		stepStart := p.start // that of the first sample of this step, on any rank
		stopped := false
		flush := func() bool {
			next := s.step(samples, positions, read)
			samples, positions = nil, nil
			stepStart = read
			stopped = !yield(next, nil)
			return !stopped
		}
		err := s.each(ctx, pass, func(sample T) bool {
			if read >= p.start && (read-p.start)%ranks == rank {
				samples = append(samples, sample)
				positions = append(positions, read)
			}
			read++
			return read-stepStart < p.BatchSize*ranks || flush()
		})
		switch {
		case stopped:
		case ctx.Err() != nil: // a stream that ended for this reason has not reached its end
			yield(step[B]{}, context.Cause(ctx))
		case err != nil:
			yield(step[B]{}, &SampleError{read, err})
		case read < p.start:
			yield(step[B]{}, fmt.Errorf("the stream ended after %d samples, but %d were used before: it must give the same samples each time", read, p.start))
		case read > stepStart && !p.DropLast:
			flush()
		case stepStart == 0 && s.Sharding == ByLoader:
			if err := p.checkEnough(read); err != nil {
				yield(step[B]{}, err)
			}
		}
	}
}

func (s streamed[B, T]) step(samples []T, positions []int, end int) step[B] {
	if len(samples) == 0 {
		return step[B]{end: end}
	}
	return step[B]{func(context.Context) (B, error) { return join(s.collate, samples, positions) }, end}
}

// each turns the stream's panics into errors, but not those of use, which may run the user's loop.
func (s streamed[B, T]) each(ctx context.Context, pass Pass, use func(T) bool) (err error) {
	using := false
	defer func() {
		if !using {
			if p := recover(); p != nil {
				err = panicError(p)
			}
		}
	}()
	for sample, err := range s.Read(ctx, pass) {
		if err != nil || ctx.Err() != nil {
			return err
		}
		using = true
		more := use(sample)
		using = false
		if !more {
			break
		}
	}
	return nil
}
