package main

import (
	"context"
	"math/rand/v2"
	"runtime"
	"strconv"
	"time"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

func newStart(_ context.Context, acc *gallop.Accelerator, _ job) (work, error) {
	return func(int) (figures, error) {
		return figures{"loss": torch.Ones([]int{4}, acc.Device()).Sum().Item()}, nil
	}, nil
}

// newOperator adds four floats. Opening the scopes and freeing the results are in the time.
func newOperator(context.Context, *gallop.Accelerator, job) (work, error) {
	const inScope = 50
	a, b := torch.Ones([]int{4}), torch.Ones([]int{4})
	return func(steps int) (figures, error) {
		scopes := max(1, steps/inScope)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		start := time.Now()
		for range scopes {
			torch.Scope(func() {
				for range inScope {
					a.Add(b)
				}
			})
		}
		seconds, calls := time.Since(start).Seconds(), float64(scopes*inScope)
		runtime.ReadMemStats(&after)
		return figures{
			"seconds": seconds / calls, "allocations": float64(after.Mallocs-before.Mallocs) / calls,
			"loss": a.Add(b).Sum().Item(),
		}, nil
	}, nil
}

func newAllReduce(ctx context.Context, acc *gallop.Accelerator, _ job) (work, error) {
	return func(steps int) (result figures, err error) {
		result = figures{}
		for _, size := range [...]struct{ bytes, repeats int }{{64 << 10, 20}, {1 << 20, 8}, {25 << 20, 1}} {
			t := torch.Zeros([]int{size.bytes / 4}, acc.Device())
			reduce := func() error { return acc.Group().AllReduce(ctx, t, dist.Sum) }
			if result[strconv.Itoa(size.bytes)], err = timed(ctx, acc, steps*size.repeats, reduce); err != nil {
				return nil, err
			}
			t.AddScalarInPlace(acc.Rank() + 1)
			if err := reduce(); err != nil {
				return nil, err
			}
			result["loss"] += t.Max().Item()
			t.Free()
		}
		return result, nil
	}, nil
}

type sample struct {
	Image *torch.Tensor
	Label int
}

type images struct {
	pixels *torch.Tensor
	count  int
}

func (d images) Len() int { return d.count }

func (d images) Get(_ context.Context, index int, _ *rand.Rand) (sample, error) {
	return sample{d.pixels.Select(0, index), index % 10}, nil
}

// newEpoch loads one shuffled epoch, whatever the number of steps.
func newEpoch(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	type batch struct{ Image, Label *torch.Tensor }
	source := data.FromDataset(images{torch.Rand([]int{j.Samples, 1, 28, 28}), j.Samples}, data.Stack[batch, sample])
	loader := gallop.PrepareLoader(acc, source, data.Config{BatchSize: j.Batch, Shuffle: true, Workers: 2})
	return func(int) (figures, error) {
		start, labels := time.Now(), 0.0
		for b, err := range loader.Batches(ctx) {
			if err != nil {
				return nil, err
			}
			torch.Scope(func() { labels += b.Label.Sum().Item() })
		}
		return figures{"seconds": time.Since(start).Seconds(), "loss": labels}, nil
	}, nil
}

// newLoader gives an epoch's time for each batch.
func newLoader(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	epoch, err := newEpoch(ctx, acc, j)
	return func(steps int) (figures, error) {
		result, err := epoch(steps)
		if err == nil {
			result["seconds"] /= float64(j.Samples / j.Batch)
		}
		return result, err
	}, err
}
