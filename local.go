package gallop

import (
	"context"
	"fmt"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Local returns the strategy of a run that has one rank.
func Local() Strategy { return local{} }

type local struct{}

func (local) Start(_ context.Context, group *dist.Group) error {
	if group.Size() != 1 {
		return fmt.Errorf("the local strategy is for one rank, and this job has %d: leave Config.Strategy nil", group.Size())
	}
	return nil
}

func (local) PrepareModel(context.Context, any) error { return nil }

func (local) Backward(_ context.Context, loss *torch.Tensor, _ bool) error {
	if loss == nil {
		return nil
	}
	return torch.Try(func() { loss.Backward() })
}

func (local) Close() error { return nil }
