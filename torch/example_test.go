package torch_test

import (
	"fmt"

	"github.com/gallop-ml/gallop/torch"
)

// This fits y = 3x by gradient descent.
func Example() {
	x := torch.FromSlice([]float32{1, 2, 3})
	y := x.MulScalar(3)
	w := torch.Zeros(nil).SetRequiresGrad(true)
	for range 50 {
		torch.Scope(func() {
			x.Mul(w).Sub(y).Square().Mean().Backward()
			torch.NoGrad(func() { w.SubInPlace(w.Grad(), torch.Arg("alpha", 0.1)) })
			w.SetGrad(nil)
		})
	}
	fmt.Printf("%.2f\n", w.Item())
	// Output: 3.00
}

func ExampleTensor_Index() {
	x := torch.Arange(12).View(3, 4)
	fmt.Println(x.Index(torch.Slice(1, torch.End), []int{0, -1})) // x[1:, [0, -1]]
	fmt.Println(x.SetIndex(0, x.GtScalar(5)).Index(1))            // x[x > 5] = 0; x[1]
	// Output:
	// tensor([[ 4,  7],
	//         [ 8, 11]])
	// tensor([4, 5, 0, 0])
}

func ExampleTidy() {
	var temporary *torch.Tensor
	sum := torch.Tidy(func() *torch.Tensor {
		temporary = torch.Ones([]int{3})
		return temporary.Sum()
	})
	fmt.Println(sum, temporary)
	// Output: tensor(3.) tensor(<freed>)
}

func ExampleTry() {
	x := torch.Ones([]int{2, 3})
	fmt.Println(torch.Try(func() { x.View(4) }))
	// Output: aten::view: shape '[4]' is invalid for input of size 6
}

// This rounds, but passes the gradient straight through.
func ExampleFunction() {
	round := torch.Function{
		Forward: func(_ *torch.FunctionContext, inputs []*torch.Tensor) []*torch.Tensor {
			return []*torch.Tensor{inputs[0].Round()}
		},
		Backward: func(_ *torch.FunctionContext, grads []*torch.Tensor) []*torch.Tensor { return grads },
	}
	x := torch.FromSlice([]float32{0.9, 2.2}).SetRequiresGrad(true)
	round.Apply(x)[0].Square().Sum().Backward()
	fmt.Println(x.Grad())
	// Output: tensor([2., 4.])
}

func ExampleCheckpoint() {
	block := func(x *torch.Tensor) *torch.Tensor {
		fmt.Println("running")
		return x.Square().Square()
	}
	x := torch.FromScalar(2.0).SetRequiresGrad(true)
	torch.Checkpoint(block, x).Backward()
	fmt.Println(x.Grad().Item())
	// Output:
	// running
	// running
	// 32
}
