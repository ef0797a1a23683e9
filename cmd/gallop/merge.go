package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/checkpoint"
)

func newMergeCommand() *cobra.Command {
	var part string
	cmd := &cobra.Command{
		Use:   "merge CHECKPOINT OUTPUT",
		Short: "Write a checkpoint's model as ordinary safetensors",
		Long: `Merge puts the shards of a checkpoint's model together, one tensor at a time. CHECKPOINT is a checkpoint,
or a folder of them, of which it takes the newest. OUTPUT is a .safetensors file, or a
.safetensors.index.json, which gets files of 5 GB beside it. Either may be an s3:// URL.

It needs a runtime, and the memory of the largest tensor.`,
		Example: "  gallop merge runs/gpt model.safetensors",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 {
				return fmt.Errorf("merge takes a CHECKPOINT and an OUTPUT, and got %d arguments", len(args))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			info, err := checkpoint.Merge(cmd.Context(), args[0], part, args[1])
			if err == nil {
				fmt.Fprintf(cmd.OutOrStdout(), "wrote %q of step %d, from %s\n", part, info.Step, info.Location)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&part, "part", "model", "the `NAME` that the model has in the checkpoint's State")
	return cmd
}
