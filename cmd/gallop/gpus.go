package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

func newGPUsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "gpus",
		Short: "Print the name of each GPU that the runtime can use, one a line",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			names, err := gpuNames()
			for _, name := range names {
				fmt.Fprintln(cmd.OutOrStdout(), name)
			}
			return err
		},
	}
}

func gpuNames() ([]string, error) {
	if err := native.Load(); err != nil {
		return nil, err
	}
	var names []string
	for i := range cuda.DeviceCount() {
		name, err := cuda.Name(torch.CUDA(i))
		if err != nil {
			return nil, err
		}
		names = append(names, name)
	}
	return names, nil
}
