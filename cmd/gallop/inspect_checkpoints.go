package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gallop-ml/gallop/checkpoint"
)

// listCheckpoints returns what is wrong with any of them.
func listCheckpoints(out io.Writer, reports []checkpoint.Report) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "CHECKPOINT\tSTATUS\tSTEP\tRANKS\tSAVED\tSCORE\tSIZE\tPARTS")
	var faults error
	var notes []byte
	for _, r := range reports {
		faults = errors.Join(faults, r.Err)
		status := statusOf(r)
		if r.Suspect != "" {
			notes = append(notes, fmt.Sprintf("\nsuspect in %s: %s\n", r.Location, r.Suspect)...)
		}
		if r.WorldSize == 0 { // no manifest
			fmt.Fprintf(table, "%s\t%s\t-\t-\t-\t-\t-\t-\n", r.Location, status)
			continue
		}
		score := "-"
		if r.Score != nil {
			score = fmt.Sprintf("%.6g", *r.Score)
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%s\t%s\t%s\t%s\n", r.Location, status, r.Step, r.WorldSize,
			r.SavedAt.Format(time.RFC3339), score, formatBytes(r.Size), printable(strings.Join(slices.Sorted(maps.Keys(r.Parts)), " ")))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	_, err := out.Write(notes)
	return errors.Join(err, faults)
}

func statusOf(r checkpoint.Report) string {
	switch {
	case errors.Is(r.Err, checkpoint.ErrDamaged):
		return "DAMAGED"
	case errors.Is(r.Err, checkpoint.ErrNonFinite):
		return "NON-FINITE"
	case r.Err != nil:
		return "UNREADABLE"
	case r.Suspect != "":
		return "SUSPECT"
	}
	return "whole"
}
