package gallop

import (
	"context"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/drift"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Rank returns this process's number in the job, from 0.
func (a *Accelerator) Rank() int { return a.group.Rank() }

// WorldSize returns the number of ranks in the job.
func (a *Accelerator) WorldSize() int { return a.group.Size() }

// LocalRank returns this process's number among the ranks on its host.
func (a *Accelerator) LocalRank() int { return a.group.LocalRank() }

// LocalSize returns the number of ranks on this host.
func (a *Accelerator) LocalSize() int { return a.group.LocalSize() }

// IsMain reports whether this is rank 0, which logs and writes checkpoints.
func (a *Accelerator) IsMain() bool { return a.Rank() == 0 }

// Group returns all the ranks, for the collectives that the Accelerator does not have.
func (a *Accelerator) Group() *dist.Group { return a.group }

func (a *Accelerator) comm() *comm.Group { return (*comm.Group)(a.group) }

// groupFor is the group for the Accelerator's own collectives, as opposed to those that users ask for.
func (a *Accelerator) groupFor(purpose string) *dist.Group {
	return (*dist.Group)(a.comm().For(purpose))
}

// Barrier returns once every rank has called it.
func (a *Accelerator) Barrier(ctx context.Context) error { return a.group.Barrier(ctx) }

// Synchronize is [Accelerator.Barrier], but first waits for this rank's GPU to finish its collectives.
// One of those can fail after its update has returned, and leave wrong weights. It also checks that the
// ranks have trained the same weights. So call this on every rank before you export them. Saving a
// checkpoint makes the same checks by itself.
func (a *Accelerator) Synchronize(ctx context.Context) error {
	if err := a.group.Synchronize(ctx); err != nil {
		return err
	}
	if err := a.Barrier(ctx); err != nil {
		return err
	}
	return a.compareReplicas(ctx, drift.Ending)
}

// AllReduce replaces t by its average over the ranks. For another reduction, use [Accelerator.Group].
func (a *Accelerator) AllReduce(ctx context.Context, t *torch.Tensor) error {
	return a.axes.Data.AllReduce(ctx, t, dist.Average)
}

// Sum returns the total of each value over the ranks. Here, as in AllReduce, Mean, AllGather and [Share], the
// ranks of a tensor group count as one, since they have the same data.
func (a *Accelerator) Sum(ctx context.Context, values ...float64) ([]float64, error) {
	values = slices.Clone(values)
	if err := a.axes.Data.AllReduceFloats(ctx, values, dist.Sum); err != nil {
		return nil, err
	}
	return values, nil
}

// Mean returns the mean of a metric over all ranks' samples, from each rank's sum and count. It is
// exact when ranks have different counts, and NaN when none has any.
func (a *Accelerator) Mean(ctx context.Context, sum float64, count int) (float64, error) {
	totals, err := a.Sum(ctx, sum, float64(count))
	if err != nil {
		return 0, err
	}
	return totals[0] / totals[1], nil
}

// AllGather joins every rank's rows along the first dimension, in rank order, on every rank. The ranks
// may have different numbers of rows, and one that has none may pass nil. A tensor with no dimensions
// is one row. If all pass nil, so is the result.
func (a *Accelerator) AllGather(ctx context.Context, rows *torch.Tensor) (all *torch.Tensor, err error) {
	err = attempt.Do(func() (err error) {
		all = torch.Tidy(func() (all *torch.Tensor) {
			all, err = a.allGather(ctx, rows)
			return all
		})
		return err
	})
	return all, err
}

func (a *Accelerator) allGather(ctx context.Context, rows *torch.Tensor) (*torch.Tensor, error) {
	type kind struct {
		DType torch.DType
		Count int
		Row   []int
		OnCPU bool
	}
	var mine kind
	if rows != nil {
		rows = rows.Detach()
		if rows.Dim() == 0 {
			rows = rows.Unsqueeze(0)
		}
		mine = kind{rows.DType(), rows.Size(0), rows.Shape()[1:], rows.Device() == torch.CPU}
	}
	kinds, err := dist.AllGatherValues(ctx, a.axes.Data, mine)
	first := slices.IndexFunc(kinds, func(k kind) bool { return k.DType != 0 })
	if first < 0 {
		return nil, err
	}
	want, most := kinds[first], 0
	for rank, k := range kinds {
		most = max(most, k.Count)
		if k.DType != 0 && (k.DType != want.DType || !slices.Equal(k.Row, want.Row)) {
			return nil, fmt.Errorf("AllGather: a row is %v%v on rank %d, but %v%v on rank %d", want.DType, want.Row, first, k.DType, k.Row, rank)
		}
	}
	device := a.device
	if want.OnCPU {
		device = torch.CPU
	}
	// Under PyTorch's protocol, a group gathers only equal shapes.
	padded := torch.Empty(append([]int{most}, want.Row...), want.DType, device)
	if rows != nil {
		padded.Narrow(0, 0, mine.Count).CopyInPlace(rows)
	}
	parts, err := a.axes.Data.AllGather(ctx, padded)
	if err != nil {
		return nil, err
	}
	for rank, part := range parts {
		parts[rank] = part.Narrow(0, 0, kinds[rank].Count)
	}
	return torch.Cat(parts, 0), nil
}

// OnMain calls f on the main rank alone, and returns the zero value on the others, which do not wait.
func OnMain[T any](a *Accelerator, f func() (T, error)) (result T, err error) {
	if !a.IsMain() {
		return result, nil
	}
	return f()
}

// MainFirst calls f on the main rank, and when that has succeeded, on the others: the first can fill a
// cache that the rest read. If f fails on any rank, all get an error.
func (a *Accelerator) MainFirst(ctx context.Context, f func() error) error {
	for _, mine := range []bool{a.IsMain(), !a.IsMain()} {
		var err error
		if mine {
			err = attempt.Do(f)
		}
		if err := a.comm().For("MainFirst").Agree(ctx, nil, err); err != nil {
			return err
		}
	}
	return nil
}

// Share returns this rank's chunk of items. The chunks follow one another in rank order, cover
// each item once, and differ in length by at most one.
func Share[S ~[]E, E any](a *Accelerator, items S) S {
	ranks := a.axes.Data
	size, extra := len(items)/ranks.Size(), len(items)%ranks.Size()
	start := func(rank int) int { return rank*size + min(rank, extra) }
	return slices.Clip(items[start(ranks.Rank()):start(ranks.Rank()+1)])
}
