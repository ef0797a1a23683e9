package data

import (
	"context"
	"errors"
	"iter"
	"sync"
	"time"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// loaded is a step with its batch.
type loaded[B any] struct {
	batch    B
	present  bool
	end      int
	bookmark bookmark
}

// loadSteps yields a plan's batches in order, and ends after the first error.
func loadSteps[B any](ctx context.Context, source reader[B], p plan) iter.Seq2[loaded[B], error] {
	if p.Workers > 0 {
		return prefetch(ctx, source, p)
	}
	return func(yield func(loaded[B], error) bool) {
		ctx, cancel := context.WithCancel(ctx) // ends whatever a stream has started
		defer cancel()
		for s, err := range source.steps(ctx, p) {
			var result loaded[B]
			if err == nil {
				result, err = s.run(ctx, p.Device)
			}
			if !yield(result, err) || err != nil {
				return
			}
		}
	}
}

func (s step[B]) run(ctx context.Context, device torch.Device) (result loaded[B], err error) {
	if ctx.Err() != nil {
		return result, context.Cause(ctx)
	}
	result.end, result.bookmark = s.end, s.bookmark
	if s.load == nil {
		return result, nil
	}
	err = catch(func() (err error) {
		torch.Scope(func() {
			var batch B
			if batch, err = s.load(ctx); err == nil {
				result.batch = own(batch, device)
				result.present = true
			}
		})
		return err
	})
	return result, err
}

// task is a step on its way through the workers.
type task[B any] struct {
	step[B]
	result loaded[B]
	err    error
	done   chan struct{}
}

// stopGrace is how long a loop that is ending waits for a sample that ignores its context.
const stopGrace = 5 * time.Second

var errGoexit = errors.New("a worker's goroutine was ended by runtime.Goexit")

type prefetcher[B any] struct {
	work    chan *task[B] // to the workers
	ordered chan *task[B] // the same tasks, to the loop
	room    chan struct{} // holds one token for each task that the loop has not taken
}

func prefetch[B any](ctx context.Context, source reader[B], p plan) iter.Seq2[loaded[B], error] {
	return func(yield func(loaded[B], error) bool) {
		f := prefetcher[B]{
			work:    make(chan *task[B], p.Prefetch),
			ordered: make(chan *task[B], p.Prefetch+1), // and a last one for an error, so that no send waits
			room:    make(chan struct{}, p.Prefetch),
		}
		ctx, cancel := context.WithCancel(ctx)
		var goroutines sync.WaitGroup
		var waitingFor *task[B]
		goroutines.Go(func() { f.plan(ctx, source.steps(ctx, p)) })
		for range min(p.Workers, p.Prefetch) {
			goroutines.Go(func() { f.serve(ctx, p.Device) })
		}
		defer func() {
			cancel()
			f.stop(&goroutines, waitingFor)
		}()
		for ctx.Err() == nil {
			var more bool
			select {
			case waitingFor, more = <-f.ordered:
			case <-ctx.Done():
			}
			if ctx.Err() != nil {
				break
			}
			if !more {
				return
			}
			select {
			case <-waitingFor.done:
			case <-ctx.Done():
				continue
			}
			t := waitingFor
			waitingFor = nil  // its batch is the loop's now, so stop must not free it
			if t.err == nil { // the task that reports a failure to plan took no room
				<-f.room
			}
			if !yield(t.result, t.err) || t.err != nil {
				return
			}
		}
		yield(loaded[B]{}, context.Cause(ctx))
	}
}

// plan queues steps as there is room for them.
func (f prefetcher[B]) plan(ctx context.Context, steps iter.Seq2[step[B], error]) {
	// A task's error starts as errGoexit, and stays so only if its function never returns.
	failure := &task[B]{err: errGoexit, done: make(chan struct{})}
	defer func() {
		close(failure.done)
		if failure.err != nil {
			f.ordered <- failure
		}
		close(f.ordered)
		close(f.work)
	}()
	queue := func() error {
		for s, err := range steps {
			if err != nil {
				return err
			}
			select {
			case f.room <- struct{}{}:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			t := &task[B]{step: s, err: errGoexit, done: make(chan struct{})}
			f.work <- t
			f.ordered <- t
		}
		return nil
	}
	failure.err = catch(func() (err error) {
		native.Serial(func() { err = queue() })
		return err
	})
}

func (f prefetcher[B]) serve(ctx context.Context, device torch.Device) {
	for t := range f.work {
		func() {
			defer close(t.done)
			t.err = catch(func() (err error) {
				// Not around the loop: a goroutine that is locked to its thread is slow to wake.
				native.Serial(func() { t.result, err = t.run(ctx, device) })
				return err
			})
		}()
	}
}

// stop waits for the goroutines, and frees the batches that nobody will get.
func (f prefetcher[B]) stop(goroutines *sync.WaitGroup, taken *task[B]) {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		goroutines.Wait()
		if taken != nil {
			free(taken.result.batch)
		}
		for t := range f.ordered {
			free(t.result.batch)
		}
	}()
	select {
	case <-stopped:
	case <-time.After(stopGrace):
	}
}
