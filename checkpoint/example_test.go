package checkpoint_test

import (
	"context"
	"fmt"
	"log"
	"math"
	"os"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

func ExampleStore() {
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "run")
	check(err)
	defer os.RemoveAll(dir)
	group, err := dist.Init(ctx, dist.Config{})
	check(err)
	defer group.Close()
	store, err := checkpoint.Open(ctx, group, dir, checkpoint.Keep(2))
	check(err)
	defer store.Close()

	note := "warming up"
	state := checkpoint.State{"model": nn.NewLinear(3, 2), "note": checkpoint.Value(&note)}
	check(store.Save(ctx, 100, state, math.NaN()))
	note = "lost"
	info, err := store.Resume(ctx, state)
	check(err)
	fmt.Println(info.Step, note)
	// Output: 100 warming up
}
