package combinations

import (
	"slices"
	"strings"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
)

// A feature is a switch of the program. With none on, it trains a model that is written in Go, under DDP and in float32.
type feature string

const (
	exported     feature = "exported"
	llamaModel   feature = "llama"
	adapted      feature = "lora"
	sharded      feature = "sharded"
	fullySharded feature = "fsdp"
	hybrid       feature = "hybrid"
	offload      feature = "offload"
	tensor       feature = "tensor"
	bf16         feature = "bf16"
	fp16         feature = "fp16"
	fp8          feature = "fp8"
	recompute    feature = "recompute"
	deferred     feature = "deferred"
	average      feature = "average"
	parametrised feature = "parametrised"
	syncNorm     feature = "syncnorm"
	accumulate   feature = "accumulate"
	trainable    feature = "trainable"
	elsewhere    feature = "elsewhere"
	replace      feature = "replace"
	stream       feature = "table"
	exporting    feature = "exporting"
	tracked      feature = "tracker"
)

var allFeatures = features{
	exported, llamaModel, adapted, sharded, fullySharded, hybrid, offload, tensor, bf16, fp16, fp8, recompute, deferred,
	average, parametrised, syncNorm, accumulate, trainable, elsewhere, replace, stream, exporting, tracked,
}

// areAlternatives reports whether two features are values of one setting, so that no program can ask for both.
func areAlternatives(a, b feature) bool {
	settings := []features{{exported, llamaModel}, {bf16, fp16, fp8}, {sharded, fullySharded}, {sharded, offload}}
	return slices.ContainsFunc(settings, func(s features) bool { return s.has(a) && s.has(b) })
}

type features []feature

func parse(names string) (fs features) {
	for name := range strings.FieldsSeq(names) {
		if !allFeatures.has(feature(name)) {
			panic("no feature is called " + name)
		}
		fs = append(fs, feature(name))
	}
	return fs
}

// has reports whether any of some features is on.
func (fs features) has(wanted ...feature) bool {
	return slices.ContainsFunc(fs, func(f feature) bool { return slices.Contains(wanted, f) })
}

func (fs features) only(kept ...feature) features {
	return slices.DeleteFunc(slices.Clone(fs), func(f feature) bool { return !slices.Contains(kept, f) })
}

func (fs features) without(dropped ...feature) features {
	return slices.DeleteFunc(slices.Clone(fs), func(f feature) bool { return slices.Contains(dropped, f) })
}

func (fs features) mesh() (m gallop.Mesh) {
	if fs.has(hybrid) {
		m.Replicate = 2
	}
	if fs.has(tensor) {
		m.Tensor = 2
	}
	return m
}

// ranks is the fewest that give each axis in use two.
func (fs features) ranks() int {
	m := fs.mesh()
	return 2 * max(1, m.Replicate) * max(1, m.Tensor)
}

func (fs features) strategy() gallop.Strategy {
	switch {
	case fs.has(sharded):
		return ddp.NewShardedStrategy(ddp.Config{})
	case fs.has(fullySharded, hybrid, offload):
		return fsdp.NewStrategy(fsdp.Config{Offload: fs.has(offload)})
	}
	return nil
}

func (fs features) precision() amp.Precision {
	switch {
	case fs.has(bf16):
		return amp.BFloat16
	case fs.has(fp16):
		return amp.Float16
	case fs.has(fp8):
		return amp.Float8
	}
	return amp.Float32
}

// plain keeps only what defines the right weights: the model, what of it trains, and the order of the data. The rest
// of what it keeps chooses the files to write.
func (fs features) plain() features {
	kept := fs.only(exported, llamaModel, adapted, parametrised, syncNorm, trainable, stream, average, exporting)
	if fs.has(accumulate) && fs.has(syncNorm, parametrised) { // both keep statistics that each batch moves
		kept = append(kept, accumulate)
	}
	return kept
}

// underAnotherStrategy is for three ranks, which no run has.
func (fs features) underAnotherStrategy() features {
	rest := fs.without(sharded, fullySharded, hybrid, offload, tensor)
	switch {
	case fs.has(offload):
		return rest
	case fs.has(fullySharded) && !fs.has(hybrid):
		return append(rest, sharded)
	}
	return append(rest, fullySharded)
}

type pair [2]feature

func (p pair) String() string { return string(p[0]) + " with " + string(p[1]) }

func (p pair) is(a, b feature) bool { return p == pair{a, b} || p == pair{b, a} }
