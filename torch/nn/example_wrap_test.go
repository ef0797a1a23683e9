package nn_test

import (
	"fmt"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Residual embeds Hooks, so wrappers can go around the whole of it as well as around its layers.
type Residual struct {
	nn.Hooks
	Up, Down *nn.Linear
}

func (r *Residual) Forward(x *torch.Tensor) *torch.Tensor { return r.Run(x, r.forward) }

func (r *Residual) forward(x *torch.Tensor) *torch.Tensor {
	return x.Add(r.Down.Forward(r.Up.Forward(x).ReLU()))
}

type Stack struct{ Blocks []*Residual }

func NewStack(depth int) *Stack {
	s := &Stack{}
	for range depth {
		s.Blocks = append(s.Blocks, &Residual{Up: nn.NewLinear(8, 32), Down: nn.NewLinear(32, 8)})
	}
	return s
}

func (s *Stack) Forward(x *torch.Tensor) *torch.Tensor {
	for _, block := range s.Blocks {
		x = block.Forward(x)
	}
	return x
}

// Gate multiplies a layer's output by a trainable vector.
type Gate struct{ Gain *torch.Tensor }

func (g *Gate) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x).Mul(g.Gain) }

// This freezes a model, and adds a few parameters to train.
func ExampleWrapEach() {
	model := NewStack(2)
	nn.Freeze(model)
	nn.WrapEach(model, "blocks.*.up", func(_ string, module any) nn.Wrapper {
		outputs := module.(*nn.Linear).Weight.Size(0)
		return &Gate{Gain: nn.NewParameter(torch.Ones([]int{outputs}))}
	})
	for _, p := range nn.Parameters(model) {
		if p.Tensor.RequiresGrad() {
			fmt.Println(p.Name, p.Tensor.Shape())
		}
	}
	// Output:
	// blocks.0.up.gain [32]
	// blocks.1.up.gain [32]
}

func ExampleOnForward() {
	model := NewStack(2)
	remove := nn.OnForward(model, "blocks.1.*", func(path string, input, output *torch.Tensor) {
		fmt.Println(path, input.Shape(), "to", output.Shape())
	})
	defer remove()
	model.Forward(torch.Ones([]int{5, 8}))
	// Output:
	// blocks.1.up [5 8] to [5 32]
	// blocks.1.down [5 32] to [5 8]
}

// A hook shows each block running again, last first, when the backward pass needs its activations.
func ExampleRecompute() {
	model := NewStack(2)
	nn.Recompute(model, "blocks.*")
	nn.OnForward(model, "**.up", func(path string, _, _ *torch.Tensor) { fmt.Println("running", path) })

	loss := model.Forward(torch.Ones([]int{5, 8})).Sum()
	fmt.Println("backward")
	loss.Backward()
	// Output:
	// running blocks.0.up
	// running blocks.1.up
	// backward
	// running blocks.1.up
	// running blocks.0.up
}

func ExampleSummary() {
	model := NewStack(12)
	nn.Recompute(model, "blocks.*")
	fmt.Print(nn.Summary(model))
	// Output:
	// (model)        Stack          6,624
	//   blocks.0-11  12 × Residual    552  wrapped in recomputation
	//     up         Linear           288  weight [32 8], bias [32]
	//     down       Linear           264  weight [8 32], bias [8]
	// 6624 of 6624 parameters are trainable (100%)
}
