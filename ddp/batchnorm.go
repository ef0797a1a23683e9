package ddp

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/hook"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

var syncBatchNorm = native.NewFunc("ddp.batch_norm")

// batchNorm is the arithmetic of layers that normalise over all ranks' samples.
type batchNorm struct {
	group  *dist.Group
	layers []*nn.BatchNorm
	ctx    atomic.Pointer[context.Context]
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
		e.batchNorm.layers = append(e.batchNorm.layers, layer)
		hook.SetBatchNorm(layer, e.batchNorm.forward)
		for _, buffer := range nn.Buffers(layer) {
			p.agreed[buffer.Tensor] = true
		}
	}
}

func (b *batchNorm) revert() {
	for _, layer := range b.layers {
		hook.SetBatchNorm(layer, nil)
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

func (b *batchNorm) forward(x, weight, bias, runningMean, runningVar *torch.Tensor, momentum, eps float64) *torch.Tensor {
	var results native.Values
	err := (*comm.Group)(b.group).Guard(b.context(), "SyncBatchNorm", func() (err error) {
		results, err = syncBatchNorm.Try((*comm.Group)(b.group).Object(), x, weight, bias, runningMean, runningVar, momentum, eps)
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
