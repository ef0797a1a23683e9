package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/checkpoint"
	_ "github.com/gallop-ml/gallop/remote/s3" // PATH may be an s3:// URL
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/weights"
)

func newInspectCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "inspect PATH",
		Short: "List a weight file, checkpoints or an exported model, and check for damage",
		Long: `Inspect lists the tensors in a safetensors or torch.save file, in an index with its shards, or
in a model's folder. Given a checkpoint, or a folder of them, it lists those. PATH may be an s3://
URL. It needs no runtime and little memory.

Given a .pt2 archive from torch.export, it lists the inputs, outputs and tensors, and whatever Gallop
cannot run. If there is a runtime, it also checks that its libtorch has each operator.

It exits with 1 if anything is damaged or cannot run. It checks the structure of weight files, and the
checksums of torch.save files, archives and checkpoints. A safetensors file on its own has none.

It also exits with 1 for a checkpoint whose state has turned non-finite, which it lists as NON-FINITE.
One that is SUSPECT has a new infinity that the program may have meant, and is no error.`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("inspect takes one PATH, and got %d", len(args))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if reports, err := checkpoint.Verify(cmd.Context(), args[0]); err == nil && len(reports) > 0 {
				return listCheckpoints(cmd.OutOrStdout(), reports)
			}
			return inspectFile(cmd.Context(), cmd.OutOrStdout(), args[0])
		},
	}
}

func inspectFile(ctx context.Context, out io.Writer, location string) error {
	info, err := weights.Inspect(ctx, location)
	if err != nil {
		// An archive need not have the usual name, which only decides whose error is the more useful.
		archive, archiveErr := export.Inspect(ctx, location)
		if archiveErr == nil {
			return listArchive(out, archive)
		}
		if strings.HasSuffix(location, ".pt2") {
			return archiveErr
		}
		return err
	}
	if err := listWeights(out, info); err != nil {
		return err
	}
	return weights.Verify(ctx, location)
}

func listWeights(out io.Writer, info weights.Info) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	tensors, elements := listTensors(table, "NAME", info.Tensors)
	fmt.Fprintf(table, "\nformat:\t%s\n", info.Format)
	if len(info.Shards) > 0 {
		fmt.Fprintf(table, "shards:\t%d\n", len(info.Shards))
	}
	fmt.Fprintf(table, "tensors:\t%d\nelements:\t%.0f\nsize:\t%s\n", tensors, elements, formatBytes(info.Size))
	for _, key := range slices.Sorted(maps.Keys(info.Metadata)) {
		fmt.Fprintf(table, "metadata:\t%s = %s\n", printable(key), printable(info.Metadata[key]))
	}
	return table.Flush()
}

// listTensors counts those that are not tied. Expanded views can add up to more elements than an int holds.
func listTensors(table io.Writer, heading string, list []weights.TensorInfo) (tensors int, elements float64) {
	fmt.Fprintln(table, heading+"\tDTYPE\tSHAPE\tSIZE")
	for _, t := range list {
		count := 1
		for _, n := range t.Shape {
			count *= n
		}
		size := formatBytes(int64(count * t.DType.Size()))
		if t.TiedTo != "" {
			size = "tied to " + printable(t.TiedTo)
		} else {
			tensors++
			elements += float64(count)
		}
		fmt.Fprintf(table, "%s\t%v\t%v\t%s\n", printable(t.Name), t.DType, t.Shape, size)
	}
	return tensors, elements
}

// printable keeps a file's text from flooding or steering the terminal.
func printable(text string) string {
	const limit = 200
	if len(text) > limit {
		text = strings.ToValidUTF8(text[:limit], "") + "..."
	}
	if text == "" || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return strconv.Quote(text)
	}
	return text
}

func formatBytes(n int64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	size, unit := float64(n)/1024, 0
	for ; size >= 1024; unit++ {
		size /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", size, "KMGTPE"[unit])
}
