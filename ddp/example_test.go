package ddp_test

import (
	"context"
	"fmt"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Run on its own, as here, the program is a job of one rank. Under `gallop launch -n 4` it has four,
// each with samples of its own.
func Example() {
	if err := fitLine(context.Background()); err != nil {
		fmt.Println(err)
	}
	// Output: y = 3.0x + 1.0
}

func fitLine(ctx context.Context) error {
	group, err := dist.Init(ctx, dist.Config{})
	if err != nil {
		return err
	}
	defer group.Close()
	torch.ManualSeed(uint64(group.Rank()))

	model, err := ddp.NewModel(ctx, group, nn.NewLinear(1, 1), ddp.Config{})
	if err != nil {
		return err
	}
	defer model.Close()
	line := model.Unwrap()
	opt := optim.NewSGD(nn.Parameters(line), 0.1)
	for range 100 {
		x := torch.Randn([]int{16, 1})
		loss := nn.MSE(line.Forward(x), x.MulScalar(3).AddScalar(1))
		if err := model.Backward(ctx, loss, true); err != nil {
			return err
		}
		opt.Step()
		optim.ZeroGrad(opt)
	}
	fmt.Printf("y = %.1fx + %.1f\n", line.Weight.Item(), line.Bias.Item())
	return nil
}
