package combinations

import (
	"flag"
	"slices"
	"strings"
	"testing"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
)

var chosen = flag.String("features", "", "runs to try in place of the usual ones: names of features, with commas between runs")

// runs cover each pair of features, and in float32 each pair that has no precision. The test of the manual names a
// pair that they miss.
var runs = []string{
	"exported lora fsdp replace",
	"exported lora sharded tensor deferred average parametrised replace",
	"hybrid offload recompute trainable replace exporting tracker",
	"llama hybrid fp16 average trainable replace",
	"llama offload deferred average parametrised syncnorm accumulate trainable elsewhere table tracker",
	"exported tensor recompute deferred average parametrised syncnorm accumulate trainable elsewhere table exporting tracker",
	"lora offload bf16 recompute deferred average parametrised syncnorm accumulate trainable elsewhere table exporting tracker",
	"lora hybrid tensor recompute deferred average parametrised syncnorm accumulate table tracker",
	"llama fp8 recompute average parametrised syncnorm accumulate trainable table exporting tracker",
	"exported lora offload tensor fp16 recompute deferred parametrised syncnorm accumulate trainable elsewhere table exporting tracker",
	"llama lora sharded recompute deferred average parametrised syncnorm accumulate trainable elsewhere replace table exporting",
	"lora offload tensor recompute parametrised syncnorm trainable exporting",
	"sharded average parametrised trainable exporting tracker",
	"exported lora offload tensor fp8 recompute deferred average parametrised syncnorm accumulate table exporting tracker",
	"lora deferred table",
	"llama lora sharded tensor bf16 recompute deferred average syncnorm accumulate trainable",
	"exported hybrid offload deferred trainable elsewhere tracker",
	"lora sharded fp8 average elsewhere table exporting tracker",
	"exported lora hybrid bf16 average syncnorm table",
	"llama lora tensor deferred parametrised accumulate trainable replace table tracker",
	"sharded fp16 recompute deferred syncnorm trainable table tracker",
	"exported lora hybrid fp8 recompute parametrised accumulate replace exporting",
	"llama lora hybrid deferred average parametrised accumulate trainable table",
	"exported lora sharded bf16 average parametrised syncnorm replace exporting",
}

func TestSlowRuns(t *testing.T) {
	t.Parallel()
	all := chosenOr(runs)
	b := newBench(t, all)
	for _, run := range all {
		t.Run(run, func(t *testing.T) { b.check(t, parse(run)) })
	}
	if *chosen == "" {
		t.Run("refusals", b.checkRefusals)
	}
}

// Offload moves nothing on a CPU.
func TestSimulatedOffload(t *testing.T) {
	gpu.NeedSimulated(t, 4)
	all := chosenOr([]string{
		"llama lora offload tensor recompute deferred average parametrised accumulate trainable table exporting",
		"hybrid offload fp16 average parametrised syncnorm elsewhere replace exporting tracker",
		"offload fp8 deferred",
		"lora offload bf16 average exporting",
	})
	b := newBench(t, all)
	b.onGPUs = true
	for _, run := range all {
		t.Run(run, func(t *testing.T) { b.check(t, parse(run)) })
	}
}

func chosenOr(usual []string) []string {
	if *chosen == "" {
		return usual
	}
	return slices.Collect(strings.SplitSeq(strings.ReplaceAll(*chosen, ", ", ","), ","))
}
