package main

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"io"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func quickOptions(only string) options {
	return options{
		root: "..", python: os.Getenv("GALLOP_TEST_PYTHON"), data: os.Getenv("GALLOP_TEST_FASHION_MNIST"),
		visionPython: os.Getenv("GALLOP_TEST_EXPORTER"), imageLibraries: os.Getenv("GALLOP_TEST_IMAGE_LIBRARIES"),
		only: only, quick: true, json: true, compile: "auto",
	}
}

// The peers copy the examples' models, so this also fails when an example changes alone.
func TestSlowEveryKindOfWorkRunsAndAgrees(t *testing.T) {
	o := quickOptions("step-small-1,mnist-cnn,gpt-fp32,recovery,fsdp-small,exported-llama,model-lora,model-generate,fsdp-cost-small,allreduce-2,operator,loader,images-jpeg-turbo,flat,scale-checkpoint,trap,scale-groups")
	o.plot = filepath.Join(t.TempDir(), "plot.svg")
	var out bytes.Buffer
	require.NoError(t, run(t.Context(), o, nil, &out, io.Discard))
	var r report
	require.NoError(t, json.Unmarshal(out.Bytes(), &r))
	require.Len(t, r.Rows, 18)
	for _, row := range r.Rows {
		for s, res := range row.Sides {
			assert.True(t, res.Median > 0 || row.Unit == "updates", "%s on %s", row.Title, s)
		}
	}
	require.Len(t, r.Growth, 11)
	for _, row := range r.Growth {
		assert.Positive(t, min(row.First, row.Second), row.Title)
	}
	plot, err := os.ReadFile(o.plot)
	require.NoError(t, err)
	var svg struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(plot, &svg))
	assert.Contains(t, svg.Texts, "GPT, fp32, 2 ranks")
}

func TestBadOptions(t *testing.T) {
	for want, change := range map[string]func(*options){
		`no name starts with "mnst"`: func(o *options) { o.only = "gpt,mnst" },
		"--rounds is -1":             func(o *options) { o.rounds = -1 },
		`--compile is "yes"`:         func(o *options) { o.compile = "yes" },
		"building the programs":      func(o *options) { o.root = t.TempDir() },
	} {
		o := quickOptions("start")
		change(&o)
		assert.ErrorContains(t, run(t.Context(), o, nil, io.Discard, io.Discard), want)
	}
}

func TestAFailedRankEndsItsTeam(t *testing.T) {
	script := `if [ "$RANK" = 1 ]; then echo no luck >&2; exit 3; fi; exec sleep 600`
	team, err := startTeam(t.Context(), []string{"sh", "-c", script}, os.Environ(), 2)
	require.NoError(t, err)
	_, err = team.ask(1)
	require.Error(t, err)
	assert.ErrorContains(t, team.wait(), "rank 1: exit status 3\nno luck")
}

func TestCheckLosses(t *testing.T) {
	for loss, agrees := range map[float64]bool{2: true, 2.01: true, 2.03: false, 0: false, math.Inf(1): false} {
		err := checkLosses(map[side]answer{tuned: {"loss": 2}, accelerate: {"loss": loss}}, 0.01)
		assert.Equal(t, agrees, err == nil, "a loss of %v", loss)
	}
}

func TestTablePairsRunsAndShowsTheFasterPyTorch(t *testing.T) {
	runs := func(times ...float64) (all []answer) {
		for _, time := range times {
			all = append(all, answer{"seconds": time})
		}
		return all
	}
	f := seconds("Work", "ms")[0]
	r := report{Rows: []row{summarize("work", f, map[side][]answer{
		tuned: runs(1, 2, 4), accelerate: runs(5, 4, 12), pytorch: runs(2, 4, 8), compiled: runs(1, 2.5, 6),
	})}}
	assert.Contains(t, r.table(),
		"| Work | 2000 ms |  | 5000 ms | 2500 ms (compiled) | 3.00× (2.00–5.00) | 1.25× (1.00–1.50) |  |")
	r.Rows[0].FLOPs, r.Rows[0].Peak = 100e9, 200e9
	assert.Contains(t, r.table(), "| 25% of 200 GFLOP/s |")
}
