package nccl_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/nccl"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

func Example() {
	job, err := dist.ReadJob()
	if err != nil {
		log.Fatal(err)
	}
	device, err := cuda.Choose(job.LocalRank)
	if err != nil {
		log.Fatal(err)
	}
	config := nccl.Configure(dist.Config{Device: device}, nccl.Config{HighPriority: true})
	g, err := dist.Init(context.Background(), config) // on NCCL if the device is a GPU
	if err != nil {
		log.Fatal(err)
	}
	defer g.Close()
	fmt.Println(g.Size())
	// Output: 1
}
