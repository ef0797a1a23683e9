package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

// newSelfTestCommand is one rank of doctor's self-test. It runs under any launcher, which makes it
// a check of a cluster too.
func newSelfTestCommand() *cobra.Command {
	var onGPU bool
	cmd := &cobra.Command{
		Use:   "self-test",
		Short: "Be one rank of a tiny job, to check a launcher or a cluster",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			job, err := dist.ReadJob()
			if err != nil {
				return err
			}
			if onGPU {
				if _, err := cuda.CurrentDevice(); err != nil { // or the choice would be the CPU
					return err
				}
			}
			g, err := dist.Init(cmd.Context(), dist.Config{ChooseDevice: onGPU})
			if err != nil {
				return err
			}
			report := fmt.Sprintf("%d ranks agree over %s", g.Size(), g.Transport())
			if err := errors.Join(sumGradient(cmd.Context(), g), g.Close()); err != nil {
				return err
			}
			if job.Rank == 0 {
				fmt.Fprintln(cmd.OutOrStdout(), report)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&onGPU, "cuda", false, "compute on the GPU at the local rank")
	return cmd
}

func sumGradient(ctx context.Context, g *dist.Group) error {
	device := g.Device()
	var err error
	panicked := torch.Try(func() {
		// The gradient of sum(x·w) in w is x, which is (1, rank).
		x := torch.FromSlice([]float32{1, float32(g.Rank())}, 1, 2).To(device)
		w := torch.Ones([]int{2, 1}, device).SetRequiresGrad(true)
		x.MatMul(w).Sum().Backward()
		if err = g.AllReduce(ctx, w.Grad(), dist.Sum); err != nil {
			return
		}
		n := float32(g.Size())
		if got, want := torch.ToSlice[float32](w.Grad().To(torch.CPU)), []float32{n, n * (n - 1) / 2}; !slices.Equal(got, want) {
			err = fmt.Errorf("the summed gradient is %v, not %v", got, want)
		}
	})
	return errors.Join(panicked, err)
}
