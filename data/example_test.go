package data_test

import (
	"context"
	"fmt"
	"iter"
	"log"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
)

func Example() {
	type Batch struct{ X, Y *torch.Tensor }
	images := data.FromTensors(Batch{X: torch.Zeros([]int{10, 784}), Y: torch.Arange(10)})

	loader := data.NewLoader(images, data.Config{BatchSize: 4, Shuffle: true})
	for batch, err := range loader.Batches(context.Background()) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(batch.X.Shape(), torch.ToSlice[int](batch.Y))
	}
	fmt.Println("epoch", loader.Epoch())
	// Output:
	// [4 784] [2 6 1 8]
	// [4 784] [4 5 0 9]
	// [2 784] [3 7]
	// epoch 1
}

func ExamplePad() {
	type Sample struct {
		Tokens []int
		Source string
	}
	type Batch struct {
		Tokens *torch.Tensor
		Source []string
	}
	samples := data.Slice[Sample]{{[]int{5, 6, 7}, "books"}, {[]int{8}, "web"}}
	source := data.FromDataset(samples, data.Pad[Batch, Sample](data.PadConfig{Values: map[string]float64{"tokens": -1}}))

	for batch, err := range data.NewLoader(source, data.Config{BatchSize: 2, Workers: 2}).Batches(context.Background()) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(torch.ToSlice[int](batch.Tokens), batch.Source)
	}
	// Output: [5 6 7 8 -1 -1] [books web]
}

func ExampleFromStream() {
	squares := data.Stream[int]{
		Sharding: data.ByLoader,
		Seeks:    true,
		Read: func(_ context.Context, pass data.Pass) iter.Seq2[int, error] {
			return func(yield func(int, error) bool) {
				for i := pass.Start; i < 5 && yield(i*i, nil); i++ {
				}
			}
		},
	}
	loader := data.NewLoader(data.FromStream(squares, data.Stack[*torch.Tensor]), data.Config{BatchSize: 3})
	for batch, err := range loader.Batches(context.Background()) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(torch.ToSlice[int](batch))
	}
	// Output:
	// [0 1 4]
	// [9 16]
}
