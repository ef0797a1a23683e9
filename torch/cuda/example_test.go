package cuda_test

import (
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

func Example() {
	device, err := cuda.Choose(0) // a GPU if there is one
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(torch.Ones([]int{3}, device).Sum().Item())
	// Output: 3
}
