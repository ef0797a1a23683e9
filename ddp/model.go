package ddp

import (
	"context"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Model averages the gradients of one model across a group. For several models that one loss may
// reach, or for SyncBatchNorm, use a [Strategy].
//
// In a group that uses [dist.PyTorchProtocol], it makes the same collective calls as
// DistributedDataParallel does, so other ranks may be Python programs. It then lays its buckets out
// again after the first pass, and copies buffers before a pass rather than after it.
type Model[M any] struct {
	model   M
	engine  engine
	replica replica
}

// replica is the part of a Model that depends on its group's protocol.
type replica interface {
	prepareReplica(ctx context.Context, model any) error
	backward(ctx context.Context, loss *torch.Tensor, sync bool) error
}

// NewModel checks that all ranks have the same model, a pointer to a struct, and copies rank 0's
// parameters and buffers to the others. Every rank must call it.
func NewModel[M any](ctx context.Context, group *dist.Group, model M, config Config) (*Model[M], error) {
	config.LocalBatchNorm = true
	m := &Model[M]{model: model, engine: engine{config: config}}
	e := &m.engine
	if err := e.start(group); err != nil {
		return nil, err
	}
	m.replica = e
	if e.comm().Protocol() == comm.PyTorch && !e.alone() {
		m.replica = &pytorchReplica{engine: e}
	}
	if err := e.do("NewModel", func() error { return m.replica.prepareReplica(ctx, model) }); err != nil {
		return nil, err
	}
	return m, nil
}

// Unwrap returns the model that [NewModel] was given.
func (m *Model[M]) Unwrap() M { return m.model }

// Backward is [Strategy.Backward] for this model.
func (m *Model[M]) Backward(ctx context.Context, loss *torch.Tensor, sync bool) error {
	return m.engine.do("Backward", func() error { return m.replica.backward(ctx, loss, sync) })
}

// Close releases the buckets. The model and the group stay usable.
func (m *Model[M]) Close() error { return m.engine.close() }
