package nn_test

import (
	"fmt"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

type Classifier struct {
	Conv1 *nn.Conv
	BN1   *nn.BatchNorm
	Drop  *nn.Dropout
	FC    *nn.Linear
}

func (c *Classifier) Forward(x *torch.Tensor) *torch.Tensor {
	x = nn.MaxPool(c.BN1.Forward(c.Conv1.Forward(x)).ReLU(), 2)
	return c.FC.Forward(c.Drop.Forward(x.Flatten(1)))
}

func Example() {
	model := &Classifier{
		Conv1: nn.NewConv2d(1, 4, 3, nn.WithPadding(1), nn.WithBias(false)),
		BN1:   nn.NewBatchNorm(4),
		Drop:  nn.NewDropout(0.1),
		FC:    nn.NewLinear(4*4*4, 10),
	}
	images, labels := torch.Randn([]int{2, 1, 8, 8}), torch.FromSlice([]int{3, 7})
	nn.CrossEntropy(model.Forward(images), labels).Backward()
	for _, p := range nn.Parameters(model) {
		fmt.Println(p.Name, p.Tensor.Grad().Shape())
	}
	// Output:
	// conv1.weight [4 1 3 3]
	// bn1.weight [4]
	// bn1.bias [4]
	// fc.weight [10 64]
	// fc.bias [10]
}

func ExampleLoadStateDict() {
	model := nn.NewSequential(nn.NewLinear(2, 3), nn.NewLinear(3, 1))
	nn.To(model, torch.Float64)
	fmt.Println(nn.LoadStateDict(model, nn.StateDict(nn.NewSequential(nn.NewLinear(4, 3)))))

	var skipped nn.Skipped
	err := nn.LoadStateDict(model, nn.StateDict(nn.NewSequential(nn.NewLinear(2, 3))), nn.WithLenient(&skipped))
	fmt.Println(err, skipped.Missing)
	// Output:
	// LoadStateDict: the state dict does not fit *nn.Sequential, so nothing was loaded:
	// 	0.weight: the shape is [3 4], but the model's is [3 2]
	// 	missing keys: 1.weight, 1.bias
	// <nil> [1.weight 1.bias]
}

// Noise is a layer with a parameter, a buffer and a mode of its own.
type Noise struct {
	nn.Mode
	Gain *torch.Tensor
	Std  *torch.Tensor `nn:",buffer"`
}

func (n *Noise) Forward(x *torch.Tensor) *torch.Tensor {
	return torch.Tidy(func() *torch.Tensor {
		if n.Training() {
			x = x.Add(x.RandnLike().Mul(n.Std))
		}
		return x.Mul(n.Gain)
	})
}

func ExampleNewParameter() {
	noise := &Noise{Gain: nn.NewParameter(torch.Full([]int{2}, 3.0)), Std: nn.NewBuffer(torch.Ones([]int{2}))}
	nn.Eval(noise)
	fmt.Println(torch.ToSlice[float32](noise.Forward(torch.Ones([]int{2}))))

	model := nn.NewSequential(nn.NewLinear(2, 2), noise)
	nn.Freeze(model.Layers[0])
	fmt.Println(nn.CountParameters(model))
	// Output:
	// [3 3]
	// 2 of 8 parameters are trainable (25%)
}
