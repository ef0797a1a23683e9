package aten_test

import (
	"fmt"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

func Example() {
	image, kernel := torch.Ones([]int{1, 4, 4}), torch.Ones([]int{1, 1, 3, 3})
	fmt.Println(aten.Conv2d(image, kernel, torch.Arg("stride", 2), torch.Arg("padding", 1)))
	// Output:
	// tensor([[[4., 6.],
	//          [6., 9.]]])
}
