package ddp

import (
	"context"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Strategy gives every rank the averaged gradients of any number of models. It implements
// gallop.Strategy.
type Strategy struct{ engine engine }

// NewStrategy returns a strategy, which serves one run at a time. It may be started again after
// Close, as it is when a rank has been replaced.
func NewStrategy(config Config) *Strategy { return &Strategy{engine{config: config}} }

// Start checks the settings and takes the group to train in, which stays the caller's.
func (s *Strategy) Start(_ context.Context, group *dist.Group) error { return s.engine.start(group) }

// PrepareModel checks that all ranks have the same model, copies rank 0's parameters and buffers to
// the others, and converts its BatchNorm layers. Every rank must prepare the same models in the same
// order. Preparing a model again does nothing, unless it has gained or lost parameters: then the new
// tensors are copied, and the buckets are laid out again.
func (s *Strategy) PrepareModel(ctx context.Context, model any) error {
	return s.engine.do("PrepareModel", func() error { return s.engine.prepareReplica(ctx, model) })
}

// Backward adds the gradients of loss to those of the parameters. With sync, it then averages, over
// all ranks, those of each model that loss depends on or that has accumulated some, and copies rank
// 0's buffers of those models to the others. A nil loss adds nothing, but counts in the average.
func (s *Strategy) Backward(ctx context.Context, loss *torch.Tensor, sync bool) error {
	return s.engine.do("Backward", func() error { return s.engine.backward(ctx, loss, sync) })
}

// Close releases the buckets, and makes BatchNorm layers local again.
func (s *Strategy) Close() error { return s.engine.close() }
