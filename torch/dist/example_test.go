package dist_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Run on its own, as here, the program is a job of one rank. Under `gallop launch -n 4` it has four.
func Example() {
	ctx := context.Background()
	g, err := dist.Init(ctx, dist.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer g.Close()

	t := torch.FromSlice([]float32{1, float32(g.Rank())})
	if err := g.AllReduce(ctx, t, dist.Sum); err != nil {
		log.Print(err)
		return
	}
	names, err := dist.AllGatherValues(ctx, g, fmt.Sprint("rank ", g.Rank()))
	fmt.Println(torch.ToSlice[float32](t), names, err)
	// Output: [1 0] [rank 0] <nil>
}
