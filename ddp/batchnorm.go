package ddp

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

var syncBatchNorm = native.NewFunc("ddp.batch_norm")

// batchNorm is the arithmetic of layers that normalise over all ranks' samples.
type batchNorm struct {
	group    *dist.Group
	removals []func() // of the layers' wrappers
	ctx      atomic.Pointer[context.Context]
}

func (e *engine) convertBatchNorm(ctx context.Context, p *prepared) {
	p.agreed = map[*torch.Tensor]bool{}
	for _, module := range nn.Modules(p.model) {
		layer, ok := module.(*nn.BatchNorm)
		if !ok {
			continue
		}
		if e.batchNorm == nil {
			e.batchNorm = &batchNorm{group: e.group}
		}
		e.batchNorm.follow(ctx)
		remove := nn.Wrap(layer, "", syncedLayer{layer, e.batchNorm}, nn.WithInnermost(true), nn.WithCloned(false))
		e.batchNorm.removals = append(e.batchNorm.removals, remove)
		for _, buffer := range nn.Buffers(layer) {
			p.agreed[buffer.Tensor] = true
		}
	}
}

func (b *batchNorm) revert() {
	for _, remove := range b.removals {
		remove()
	}
}

// follow lends Forward, which takes no context, that of the strategy's latest call, so that
// cancelling a run ends a wait there too.
func (b *batchNorm) follow(ctx context.Context) { b.ctx.Store(&ctx) }

// context leaves out one that has ended or has a deadline: that was meant for its own call.
func (b *batchNorm) context() context.Context {
	ctx := *b.ctx.Load()
	if _, limited := ctx.Deadline(); limited || ctx.Err() != nil {
		return context.Background()
	}
	return ctx
}

// syncedLayer is the wrapper of one layer.
type syncedLayer struct {
	layer *nn.BatchNorm `nn:"-"`
	sync  *batchNorm    `nn:"-"`
}

func (syncedLayer) String() string { return "SyncBatchNorm" }

func (s syncedLayer) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	if !s.layer.Training() {
		return next(x)
	}
	return s.sync.forward(x, s.layer)
}

func (b *batchNorm) forward(x *torch.Tensor, layer *nn.BatchNorm) *torch.Tensor {
	momentum, eps := layer.CountBatch(x)
	var results native.Values
	err := (*comm.Group)(b.group).Guard(b.context(), "SyncBatchNorm", func() (err error) {
		results, err = syncBatchNorm.Try((*comm.Group)(b.group).Object(), x, layer.Weight, layer.Bias, layer.RunningMean, layer.RunningVar, momentum, eps)
		return err
	})
	if err != nil {
		native.Fail("%w", explainUnequalWindows(err))
	}
	return (*torch.Tensor)(results.Tensor(0))
}

func explainUnequalWindows(err error) error {
	if !errors.Is(err, dist.ErrMismatch) {
		return err
	}
	return fmt.Errorf("%w; with SyncBatchNorm, all ranks must run the same number of batches in training mode, "+
		"so give them equal windows, evaluate under nn.Eval, or set LocalBatchNorm", err)
}
