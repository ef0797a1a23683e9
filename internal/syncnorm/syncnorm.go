// Package syncnorm makes a model's BatchNorm layers normalise over all ranks' samples.
package syncnorm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

var syncBatchNorm = native.NewFunc("ddp.batch_norm")

// Layers are the layers that one strategy has converted.
type Layers struct {
	group    *dist.Group
	removals map[*nn.BatchNorm]func() // of their wrappers
	agreed   map[*torch.Tensor]bool   // their buffers, which stay equal on all ranks
	ctx      atomic.Pointer[context.Context]
}

// New returns a set with no layers.
func New(group *dist.Group) *Layers {
	return &Layers{group: group, removals: map[*nn.BatchNorm]func(){}, agreed: map[*torch.Tensor]bool{}}
}

// Convert wraps those of a model's layers that it has not wrapped before.
func (b *Layers) Convert(ctx context.Context, model any) {
	b.Follow(ctx)
	for path, module := range nn.Modules(model) {
		b.warnOfLocal(path, module)
		layer, ok := module.(*nn.BatchNorm)
		if !ok || b.removals[layer] != nil {
			continue
		}
		b.removals[layer] = nn.Wrap(layer, "", syncedLayer{layer, b}, nn.WithInnermost(true), nn.WithCloned(false))
		for _, buffer := range nn.Buffers(layer) {
			b.agreed[buffer.Tensor] = true
		}
	}
}

// warnOfLocal is for an exported model, whose graph may normalise in a way that no layer stands for.
func (b *Layers) warnOfLocal(path string, module any) {
	archive := private.ArchiveOf(module)
	if archive == nil || b.group.Size() == 1 || b.group.Rank() != 0 {
		return
	}
	if local := archive.LocalBatchNorms; len(local) > 0 {
		slog.Warn("batch norm in an exported model stays local: each rank normalises with its own batch. Set LocalBatchNorm to say that this is meant",
			"model", path, "first", local[0], "count", len(local))
	}
}

// Any reports whether a layer has been converted.
func (b *Layers) Any() bool { return len(b.removals) > 0 }

// Diverging returns a model's other buffers. It walks the model each time, since a layer may replace one.
func (b *Layers) Diverging(model any) (buffers []*torch.Tensor) {
	for _, buffer := range nn.Buffers(model) {
		if !b.agreed[buffer.Tensor] {
			buffers = append(buffers, buffer.Tensor)
		}
	}
	return buffers
}

// Revert makes the layers local again. b may be nil.
func (b *Layers) Revert() {
	if b == nil {
		return
	}
	for _, remove := range b.removals {
		remove()
	}
	clear(b.removals)
	clear(b.agreed)
}

// Follow lends Forward, which takes no context, that of the strategy's latest call, so that
// cancelling a run ends a wait there too.
func (b *Layers) Follow(ctx context.Context) {
	b.ctx.Store(&ctx)
}

// context leaves out one that has ended or has a deadline: that was meant for its own call.
func (b *Layers) context() context.Context {
	ctx := *b.ctx.Load()
	if _, limited := ctx.Deadline(); limited || ctx.Err() != nil {
		return context.Background()
	}
	return ctx
}

// syncedLayer is the wrapper of one layer.
type syncedLayer struct {
	layer *nn.BatchNorm `nn:"-"`
	sync  *Layers       `nn:"-"`
}

func (syncedLayer) String() string { return "SyncBatchNorm" }

func (s syncedLayer) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	if !s.layer.Training() {
		return next(x)
	}
	return s.sync.forward(x, s.layer)
}

func (b *Layers) forward(x *torch.Tensor, layer *nn.BatchNorm) *torch.Tensor {
	momentum, eps := private.CountBatch(layer, x)
	var results native.Values
	err := (*comm.Group)(b.group).Guard(b.context(), "SyncBatchNorm", func() (err error) {
		results, err = syncBatchNorm.Try((*comm.Group)(b.group).Object(), x, layer.Weight, layer.Bias, layer.RunningMean, layer.RunningVar, momentum, eps)
		return err
	})
	if err != nil {
		native.Fail("%w", b.Explain(err))
	}
	return (*torch.Tensor)(results.Tensor(0))
}

// Explain adds the likely cause to an error of ranks that are out of step.
func (b *Layers) Explain(err error) error {
	if !b.Any() || !errors.Is(err, dist.ErrMismatch) {
		return err
	}
	return fmt.Errorf("%w; with SyncBatchNorm, all ranks must run the same number of batches in training mode, "+
		"so give them equal windows, evaluate under nn.Eval, or set LocalBatchNorm", err)
}
