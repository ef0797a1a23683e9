package gallop

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Mesh is how a run's ranks divide the data and the model. See [Config.Mesh].
type Mesh = dist.Mesh

// Axes returns this rank's group along each axis of the run's [Mesh].
func (a *Accelerator) Axes() *dist.Axes { return a.axes }

// fillMesh gives the ranks that are left over to the axis that the strategy works along.
func (a *Accelerator) fillMesh(asked Mesh) (Mesh, error) {
	shards := a.can.sharder != nil
	switch {
	case min(asked.Replicate, asked.Shard, asked.Tensor) < 0:
		return asked, fmt.Errorf("Config.Mesh is %v, and has a negative size", asked)
	case asked.Shard > 1 && !shards:
		return asked, fmt.Errorf("Config.Mesh.Shard is %d, but the strategy %T does not shard: use fsdp.NewStrategy", asked.Shard, a.strategy)
	case asked.Tensor > 1 && a.can.ModelParallel:
		return asked, fmt.Errorf("Config.Mesh.Tensor is %d, but the strategy %T divides the model in its own way", asked.Tensor, a.strategy)
	}
	mesh := Mesh{Replicate: max(1, asked.Replicate), Shard: max(1, asked.Shard), Tensor: max(1, asked.Tensor)}
	left := max(1, a.WorldSize()/mesh.Replicate/mesh.Shard/mesh.Tensor)
	if shards && asked.Shard == 0 {
		mesh.Shard = left
	} else if asked.Replicate == 0 {
		mesh.Replicate = left
	}
	return mesh, nil
}

// startStrategy forms the mesh, and gives the strategy the ranks that get different data.
func (a *Accelerator) startStrategy(ctx context.Context, asked Mesh) error {
	mesh, err := a.fillMesh(asked)
	if err != nil {
		return err
	}
	if a.axes, err = a.group.Axes(ctx, mesh); err != nil {
		return err
	}
	a.closers = append(a.closers, a.axes.Close, a.awaitGPU)
	if a.can.sharder != nil {
		err = a.can.sharder.UseAxes(a.axes)
	}
	if err == nil {
		err = a.strategy.Start(ctx, a.axes.Data)
	}
	if err != nil {
		return fmt.Errorf("starting the strategy: %w", err)
	}
	a.closers = append(a.closers, a.strategy.Close)
	if a.splitsLayers() && a.can.sharder == nil && a.can.ShardsGradients() {
		return fmt.Errorf("the strategy %T shards gradients without the mesh, so it cannot be combined with Config.Mesh.Tensor", a.strategy)
	}
	return nil
}

func (a *Accelerator) splitsLayers() bool { return a.axes.Tensor.Size() > 1 }

// dividesModel reports whether a forward pass needs other ranks for its weights.
func (a *Accelerator) dividesModel() bool { return a.splitsLayers() || a.can.weightSharder != nil }

// gradientsAreSharded reports whether it takes other ranks to tell the gradients' norm.
func (a *Accelerator) gradientsAreSharded() bool {
	return a.can.ModelParallel || a.can.ShardsGradients() || a.splitsLayers()
}

func (a *Accelerator) dataFor(purpose string) *dist.Group {
	return (*dist.Group)((*comm.Group)(a.axes.Data).For(purpose))
}

// counted returns the parameters that this rank adds to a sum over all ranks, so that each element of the
// model counts once, however many ranks have it.
func (a *Accelerator) counted(params []torch.NamedTensor) (mine []torch.NamedTensor) {
	if !a.dividesModel() {
		return params
	}
	for _, p := range params {
		if part := placement.Of(p.Tensor); part != nil && part.Primary || part == nil && a.IsMain() {
			mine = append(mine, p)
		}
	}
	return mine
}

var compareJournals = native.NewFunc("ddp.end_backward")

// endSplitPass checks that the ranks of a tensor group have made the same calls on NCCL.
func (a *Accelerator) endSplitPass(ctx context.Context) error {
	if !a.splitsLayers() {
		return nil
	}
	group := (*comm.Group)(a.axes.Tensor)
	return group.Guard(ctx, "tensor parallelism", func() error { return torch.Try(func() { compareJournals.Call(group.Object()) }) })
}

// guarded lets ctx end the waits of forward passes in f, which take no context, and names their cause.
func (a *Accelerator) guarded(ctx context.Context, f func() error) error {
	if !a.dividesModel() {
		return f()
	}
	const call = "a pass through a divided model"
	return (*comm.Group)(a.axes.Shard).Guard(ctx, call, func() error {
		return (*comm.Group)(a.axes.Tensor).Guard(ctx, call, func() error { return attempt.Do(f) })
	})
}

// explainPass gives the cause of an error in a divided model. An operator that panics knows only that its
// collective failed, and a mismatch of gathers has one usual cause.
func (a *Accelerator) explainPass(err error) error {
	if panicked, ok := err.(*torch.Error); ok { //nolint:errorlint // a wrapped one has been explained
		err = a.guarded(context.Background(), func() error { return panicked })
	}
	if !errors.Is(err, dist.ErrMismatch) || !strings.Contains(err.Error(), "for the weights of ") {
		return err
	}
	return fmt.Errorf("%w; a sharded model needs all ranks to run the same parts of it in the same order: put passes whose number "+
		"may differ inside acc.Join, and work on one rank inside acc.WithWholeModel", err)
}

// Join lets the ranks run different numbers of passes through a fully sharded model in f, as an evaluation
// with an unpadded loader does: a rank that has finished goes on serving its shards to the others. Every
// rank must call it. Inside, a rank with no data may pass a nil loss to [Accelerator.Backward]. Other
// collectives, such as [Accelerator.Mean], go after it. Under any other strategy it just calls f.
func (a *Accelerator) Join(ctx context.Context, f func() error) (err error) {
	if a.can.weightSharder == nil || a.joined {
		return attempt.Do(f)
	}
	Override(&a.joined, true, func() { err = a.can.weightSharder.Join(ctx, f) })
	return err
}

// WithWholeModel gives every rank all the weights of a fully sharded model while f runs, so that one rank
// may use the model alone. That takes the whole model's memory. Every rank must call it. What rank 0 writes
// to the weights is kept. Under any other strategy it just calls f.
//
// Layers that are split by tensor parallelism stay so, and still need every rank of their group.
func (a *Accelerator) WithWholeModel(ctx context.Context, model any, f func() error) error {
	if a.can.weightSharder == nil {
		return attempt.Do(f)
	}
	return a.can.weightSharder.WithWholeModel(ctx, model, f)
}
