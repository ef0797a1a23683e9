package optim

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
)

func init() {
	private.ProvideOptim(private.Optim{
		GivenParameters: givenParameters,
		StepOrUndo:      func(standard any, skip *torch.Tensor) { standard.(*Standard).step(skip, skip != nil) },
		Overrun:         func(scheduler any) bool { return scheduler.(*Scheduler).overrun() },
	})
}

func givenParameters(optimizer any) [][]torch.NamedTensor {
	// By a method, so that a program's type that embeds Standard counts too.
	if built, ok := optimizer.(interface{ standard() *Standard }); ok {
		return slices.Clip(built.standard().given)
	}
	return nil
}

func (o *Standard) standard() *Standard { return o }
