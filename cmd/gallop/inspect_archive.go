package main

import (
	"errors"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/gallop-ml/gallop/torch/export"
)

func listArchive(out io.Writer, info export.Info) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, parameters := listTensors(table, "PARAMETER", info.Parameters)
	if len(info.Buffers) > 0 {
		fmt.Fprintln(table, "\t\t\t")
		listTensors(table, "BUFFER", info.Buffers)
	}
	fmt.Fprintf(table, "\nformat:\ttorch.export, from PyTorch %s\nparameters:\t%.0f\n", printable(info.TorchVersion), parameters)
	for _, input := range info.Inputs {
		fmt.Fprintf(table, "input:\t%v\n", input)
	}
	for _, output := range info.Outputs {
		fmt.Fprintf(table, "output:\t%v\n", output)
	}
	if info.Training != "" {
		fmt.Fprintf(table, "mode:\ttraining only, since it has %s\n", printable(info.Training))
	}
	for _, problem := range info.Unsupported {
		fmt.Fprintf(table, "unsupported:\t%s\n", problem)
	}
	if info.NoRuntime != nil {
		fmt.Fprintln(table, "operators:\tnot looked up in libtorch, since there is no runtime: run gallop setup")
	} else if len(info.Unsupported) == 0 {
		fmt.Fprintln(table, "operators:\tall supported")
	}
	if err := table.Flush(); err != nil || len(info.Unsupported) == 0 {
		return err
	}
	return errors.New("the archive cannot run: see the unsupported lines above")
}
