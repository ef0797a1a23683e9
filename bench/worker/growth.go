package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/track"
)

// These look for costs that grow with something other than the job. Samples is the size of that thing.

// timedOnce times f, whatever the number of steps.
func timedOnce(ctx context.Context, acc *gallop.Accelerator, f func() error) work {
	return func(int) (figures, error) {
		seconds, err := timed(ctx, acc, 1, f)
		return figures{"seconds": seconds}, err
	}
}

// newShapes gives a layer another number of rows in each pass.
func newShapes(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	layer, rows := nn.NewLinear(j.Width, j.Width), torch.Randn([]int{j.Batch + j.Samples, j.Width})
	return timedOnce(ctx, acc, func() error {
		for more := range j.Samples {
			torch.Scope(func() { layer.Forward(rows.Narrow(0, 0, j.Batch+more)).Sum().Backward() })
		}
		return nil
	}), nil
}

// newLongLoss runs operators on 1 MiB inside one update's loss, with no scope of its own.
func newLongLoss(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	model := nn.NewLinear(1, 1)
	opt := optim.NewSGD(nn.Parameters(model), 0.1)
	loss := func(x *torch.Tensor) *torch.Tensor {
		for range j.Samples {
			x = x.AddScalar(1)
		}
		return model.Forward(x.Mean().Reshape(1)).Sum()
	}
	return timedOnce(ctx, acc, func() error {
		_, err := gallop.TrainStep(ctx, acc, opt, []*torch.Tensor{torch.Zeros([]int{1 << 18})}, loss)
		return err
	}), acc.Prepare(ctx, model, opt)
}

// newBesideHeap trains on 2 GiB of batches while Go's heap holds many records. With free it frees each
// batch by hand, which leaves the collector nothing to do.
func newBesideHeap(free bool) func(context.Context, *gallop.Accelerator, job) (work, error) {
	return func(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
		records := make([]*string, j.Samples)
		for i := range records {
			records[i] = new(strconv.Itoa(i))
		}
		runtime.GC()
		const rows = 4096
		loader := gallop.PrepareLoader(acc, data.FromTensors(torch.Randn([]int{rows, j.Width})), data.Config{BatchSize: j.Batch, Shuffle: true})
		model := nn.NewLinear(j.Width, 1)
		opt := optim.NewSGD(nn.Parameters(model), 1e-4)
		loss := func(x *torch.Tensor) *torch.Tensor { return model.Forward(x).Square().Mean() }
		return timedOnce(ctx, acc, func() error {
			defer runtime.KeepAlive(records)
			for range (2 << 30) / (4 * rows * j.Width) {
				for window, err := range loader.Windows(ctx, 1) {
					if err == nil {
						_, err = gallop.TrainStep(ctx, acc, opt, window, loss)
					}
					if err != nil {
						return err
					}
					if free {
						window[0].Free()
					}
				}
			}
			return nil
		}), acc.Prepare(ctx, model, opt)
	}
}

// newGoroutines counts the threads while many goroutines are in scopes at once.
func newGoroutines(_ context.Context, _ *gallop.Accelerator, j job) (work, error) {
	return func(int) (figures, error) {
		var inside, finished sync.WaitGroup
		leave := make(chan struct{})
		inside.Add(j.Samples)
		for range j.Samples {
			finished.Go(func() {
				torch.Scope(func() {
					torch.Ones([]int{4}).Sum()
					inside.Done()
					<-leave
				})
			})
		}
		inside.Wait()
		threads := status("Threads")
		close(leave)
		finished.Wait()
		return figures{"threads": threads}, nil
	}, nil
}

// newShuffle takes the first batch of a shuffled epoch. The samples are one element, seen many times.
func newShuffle(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	loader := gallop.PrepareLoader(acc, data.FromTensors(torch.Zeros([]int{1}).Expand(j.Samples)), data.Config{BatchSize: 1, Shuffle: true})
	return timedOnce(ctx, acc, func() error {
		for _, err := range loader.Batches(ctx) {
			return err
		}
		return nil
	}), nil
}

func newGroups(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	groups := make([][]torch.NamedTensor, j.Samples)
	for i := range groups {
		groups[i] = []torch.NamedTensor{{Name: strconv.Itoa(i), Tensor: nn.NewParameter(torch.Zeros([]int{1}))}}
	}
	return timedOnce(ctx, acc, func() error {
		opt := optim.NewAdamW(groups[0], 1e-3)
		for _, group := range groups[1:] {
			opt.AddGroup(group, 1e-3)
		}
		return nil
	}), nil
}

// newRewind times what the first Log after a resume does with the lines of the run so far.
func newRewind(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	dir, err := os.MkdirTemp(j.Path, "metrics")
	if err != nil {
		return nil, err
	}
	folder, err := track.NewFolder(dir)
	for step := 0; step < j.Samples && err == nil; step++ {
		err = folder.Log(step, []track.Metric{{Name: "loss", Value: 1 / float64(step+1)}})
	}
	if err != nil {
		return nil, fmt.Errorf("writing the lines to rewind: %w", err)
	}
	return timedOnce(ctx, acc, func() error { return folder.Rewind(j.Samples - 10) }), nil
}
