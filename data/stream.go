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

	// Records, in place of Read and Seeks, gives samples that are yet to be decoded, so that no rank
	// decodes another's. It has Read's contract, and begins at Pass.Bookmark if that is set.
	Records func(ctx context.Context, pass Pass) iter.Seq2[Record[T], error]
	// Identity, if set, describes the data and its order in a few words, the same on all ranks. A
	// loader saves it, and refuses to resume in the middle of an epoch with another.
	Identity string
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
	Start           int // how many samples to skip; 0, unless the stream seeks or Bookmark is set
	// Bookmark is that of the [Record] to begin with, or "" for the epoch's first.
	Bookmark string
}

// Random returns a source for the sample at this place in the pass, counted from the beginning of
// the epoch. Its draws are the same after a resume, and new in the next epoch.
func (p Pass) Random(sample int) *rand.Rand { return sampleRandom(p.Seed, p.Epoch, p.Rank, sample) }

// FromStream returns a source that reads a stream and joins its samples with collate, which workers
// call at the same time, each in a scope. A nil collate means [Stack]. A sample must not change
// once the stream has yielded it.
func FromStream[B, T any](stream Stream[T], collate func([]T) (B, error)) Source[B] {
	if err := stream.check(); err != nil {
		return reader[B]{err: err}
	}
	if stream.Sharding != ByLoader && stream.Sharding != BySource {
		return reader[B]{err: errors.New("the stream does not say who divides it among the ranks: set Sharding to data.ByLoader or data.BySource")}
	}
	if collate == nil {
		collate = Stack[B, T]
	}
	return reader[B]{
		length: unknownLength, perRank: stream.Sharding == BySource, identity: stream.Identity,
		steps: streamed[B, T]{stream, collate}.steps,
	}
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
	} else if s.Records != nil {
		pass.Start, pass.Bookmark = p.bookmark.Sample, p.bookmark.Text
	}
	return func(yield func(step[B], error) bool) {
		var records []Record[T]
		var positions []int
		last := p.bookmark
		read := pass.Start   // the position of the next sample
		stepStart := p.start // that of the first sample of this step, on any rank
		stopped := false
		flush := func() bool {
			next := step[B]{load: s.loadOf(records, positions), end: read, bookmark: last}
			records, positions = nil, nil
			stepStart = read
			stopped = !yield(next, nil)
			return !stopped
		}
		err := s.each(ctx, pass, func(record Record[T]) bool {
			if record.Bookmark != "" && !s.Seeks { // one that seeks needs only the position
				last = bookmark{read, record.Bookmark}
			}
			if read >= p.start && (read-p.start)%ranks == rank {
				records = append(records, record)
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

// loadOf returns the work of making one batch, or nil if there are no records.
func (s streamed[B, T]) loadOf(records []Record[T], positions []int) func(context.Context) (B, error) {
	if len(records) == 0 {
		return nil
	}
	return func(ctx context.Context) (batch B, err error) {
		samples := make([]T, len(records))
		for i, record := range records {
			if ctx.Err() != nil {
				return batch, context.Cause(ctx)
			}
			if err := catch(func() (err error) {
				samples[i], err = record.Load()
				return err
			}); err != nil {
				return batch, &SampleError{positions[i], err}
			}
		}
		return join(s.collate, samples, positions)
	}
}

// each turns the stream's panics into errors, but not those of use, which may run the user's loop.
func (s streamed[B, T]) each(ctx context.Context, pass Pass, use func(Record[T]) bool) (err error) {
	using := false
	defer func() {
		if !using {
			if p := recover(); p != nil {
				err = panicError(p)
			}
		}
	}()
	for record, err := range s.records(ctx, pass) {
		if err != nil || ctx.Err() != nil {
			return err
		}
		using = true
		more := use(record)
		using = false
		if !more {
			break
		}
	}
	return nil
}
