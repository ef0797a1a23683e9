package amp_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// The first scale is too high for these gradients, so the scaler skips updates until it fits.
func Example() {
	ctx, precision := context.Background(), amp.Float16
	model := nn.NewLinear(4, 1)
	opt := optim.NewSGD(nn.Parameters(model), 0.1)
	scaler, err := amp.NewGradScaler(torch.CPU, precision, amp.ScalerConfig{})
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		var loss *torch.Tensor
		amp.Autocast(torch.CPU, precision, func() { loss = model.Forward(torch.Ones([]int{2, 4})).Sum() })
		optim.ZeroGrad(opt)
		scaler.Scale(loss).Backward()
		outcome, err := scaler.Step(ctx, opt)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(loss.DType(), scaler.CurrentScale().Item(), outcome.Applied())
		if err := scaler.Update(); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// float16 65536 false
	// float16 32768 false
	// float16 16384 true
}

func ExampleConvertToFloat8() {
	model := nn.NewLinear(20, 10)
	if err := amp.ConvertToFloat8(model); err != nil {
		log.Fatal(err)
	}
	var y *torch.Tensor
	amp.Autocast(torch.CPU, amp.Float8, func() { y = model.Forward(torch.Ones([]int{3, 20})) })
	y.Sum().Backward()
	fmt.Println(y.DType(), y.Shape(), model.Weight.Grad().DType())
	// Output: bfloat16 [3 10] float32
}
