package rng_test

import (
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
)

func Example() {
	rng.Seed(42)
	state := rng.Capture()
	noise, coin := torch.Randn([]int{3}), rng.Default().IntN(1000)

	if err := rng.Restore(state); err != nil {
		log.Fatal(err)
	}
	fmt.Println(noise.Equal(torch.Randn([]int{3})), coin == rng.Default().IntN(1000))
	// Output: true true
}

// Sampling from a model during training need not change the training's own draws.
func ExampleBranch() {
	streams := rng.NewStates(42, "sampling")
	before := rng.Capture()
	if err := rng.Branch(streams, "sampling", true, func() { torch.Rand([]int{100}) }); err != nil {
		log.Fatal(err)
	}
	fmt.Println(rng.Capture() == before)
	// Output: true
}
