package optim_test

import (
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

func Example() {
	x := torch.Zeros([]int{1}).SetRequiresGrad(true)
	opt := optim.NewAdamW([]torch.NamedTensor{{Name: "x", Tensor: x}}, 0.2, optim.WeightDecay(0))
	schedule := optim.NewScheduler(opt, optim.WarmUp(10, optim.Cosine{Steps: 190}))
	for range 200 {
		torch.Scope(func() {
			optim.ZeroGrad(opt)
			x.SubScalar(3).Square().Sum().Backward()
			optim.ClipGradNorm(optim.Parameters(opt), 1)
			opt.Step()
			schedule.Step()
		})
	}
	fmt.Printf("%.2f\n", x.Item())
	// Output: 3.00
}

// Lion, which steps by the sign of its momentum, as a rule.
func ExampleNew() {
	lion := optim.Rule{
		Name:  "Lion",
		Slots: []string{"exp_avg"},
		Update: func(g *optim.Group, param, grad *torch.Tensor, slots []*torch.Tensor, _ int) {
			param.SubInPlace(slots[0].LerpScalar(grad, 1-g.Beta1).Sign().MulScalar(g.LR))
			slots[0].LerpScalarInPlace(grad, 1-g.Beta2)
		},
	}
	x := torch.Ones([]int{1}).SetRequiresGrad(true)
	opt := optim.New(lion, []torch.NamedTensor{{Name: "x", Tensor: x}}, 0.25, optim.Betas(0.9, 0.99))
	x.Square().Sum().Backward()
	opt.Step()
	fmt.Println(x.Item())
	// Output: 0.75
}

func ExamplePrefixed() {
	model := func() []torch.NamedTensor { // stands for nn.Parameters(model)
		return []torch.NamedTensor{{Name: "weight", Tensor: torch.Ones([]int{2}).SetRequiresGrad(true)}}
	}
	opt := optim.NewSGD(slices.Concat(optim.Prefixed("encoder", model()), optim.Prefixed("decoder", model())), 0.1)
	for _, p := range optim.Parameters(opt) {
		fmt.Println(p.Name)
	}
	// Output:
	// encoder.weight
	// decoder.weight
}
