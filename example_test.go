package gallop_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// This fits y = 3x + 1.
func Example() {
	err := gallop.Run(context.Background(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
		model := nn.NewLinear(1, 1)
		opt := optim.NewSGD(nn.Parameters(model), 0.2)
		if err := acc.Prepare(ctx, model, opt); err != nil {
			return err
		}
		loader := gallop.PrepareLoader(acc, data.FromTensors(torch.Randn([]int{1024, 1})), data.Config{BatchSize: 16})
		loss := func(x *torch.Tensor) *torch.Tensor { return nn.MSE(model.Forward(x), x.MulScalar(3).AddScalar(1)) }
		for window, err := range loader.Windows(ctx, 2) {
			if err != nil {
				return err
			}
			if _, err := gallop.TrainStep(ctx, acc, opt, window, loss); err != nil {
				return err
			}
		}
		fmt.Printf("y = %.2fx + %.2f after %d updates\n", model.Weight.Item(), model.Bias.Item(), acc.Updates())
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: y = 3.00x + 1.00 after 32 updates
}
