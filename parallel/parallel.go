// Package parallel divides single layers among the ranks of a mesh's Tensor axis, from outside the model.
//
// Layers are split in pairs. The first is split by its output features, so that each rank computes a part
// of the activations, such as some attention heads. The second is split by its input features, and the ranks
// add up their results. Outside such pairs, all ranks compute the same.
//
//	err := parallel.Split(acc.Axes(), model,
//		parallel.Column("blocks.*.qkv").Fused(3).InMultiplesOf(headSize), parallel.Row("blocks.*.out"),
//		parallel.Column("blocks.*.up"), parallel.Row("blocks.*.down"))
//
// The code between the two must take its sizes from the tensors, as in View(batch, length, -1, headSize), and
// must not mix features that different ranks have, as a LayerNorm would. Dropout needs no care: between the
// two each rank draws its own masks, and elsewhere all draw the same.
package parallel

import (
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Plan says how to split the Linear layers that fit a pattern, which is as for nn.Wrap.
type Plan struct {
	pattern  string
	dim      int // of the weight
	ratios   []int
	multiple int
}

// A Linear's weight is [outputs, inputs].
const (
	outputs = iota
	inputs
	uncut
)

// Column splits layers by their output features. Each rank gets the whole input, and returns its part.
func Column(pattern string) Plan { return Plan{pattern, outputs, []int{1}, 1} }

// Row splits layers by their input features. Each rank gets its part of the input, and returns the whole.
func Row(pattern string) Plan { return Plan{pattern, inputs, []int{1}, 1} }

// Between names modules with parameters that run between a [Column] and a [Row], such as a norm that all
// attention heads share. Each rank keeps them whole but applies them to its own part, so the ranks add up their
// gradients. The module must take wrappers, and have its parameters in fields of its own.
func Between(pattern string) Plan { return Plan{pattern: pattern, dim: uncut} }

// Fused says that the features are those of several layers, end to end, so that each rank must get its part of
// each. Give their number if they are equal, as 3 for queries, keys and values, or else their proportions,
// as 4, 1, 1 for grouped queries.
func (p Plan) Fused(layers ...int) Plan {
	p.ratios = slices.Clone(layers)
	if len(layers) == 1 && layers[0] > 0 {
		p.ratios = slices.Repeat([]int{1}, layers[0])
	}
	return p
}

// InMultiplesOf keeps runs of so many features together, such as an attention head's. Ranks may then get
// unequal numbers of them. The other layer of the pair needs the same setting.
func (p Plan) InMultiplesOf(features int) Plan {
	p.multiple = features
	return p
}

// Split leaves this rank with its part of the layers, in place, and makes them communicate. Call it on every
// rank before Prepare, on models that have the same weights. A model from nn.Defer stays deferred. With a Tensor
// axis of one rank it only checks the plans. If it fails, the model is unchanged.
//
// The adapters of package lora are split with their layers, so add them first.
func Split(axes *dist.Axes, model any, plans ...Plan) error {
	err := torch.Try(func() {
		cuts, between := planCuts(axes.Tensor, model, plans), planBetween(model, plans)
		if axes.Tensor.Size() == 1 {
			return
		}
		for _, m := range between {
			sumGradients(axes.Tensor, m.Name, m.Module)
		}
		streams := &streams{rank: axes.Tensor.Rank(), device: axes.Tensor.Device()}
		for _, c := range cuts {
			torch.Scope(func() { c.apply(axes, streams) })
		}
	})
	if err != nil {
		return fmt.Errorf("parallel.Split: %w", err)
	}
	return nil
}

// cut is how one layer is split on this rank.
type cut struct {
	path  string
	layer *nn.Linear
	dim   int
	spans []placement.Span
	adapter
}

func planCuts(group *dist.Group, model any, plans []Plan) (cuts []cut) {
	names := map[*torch.Tensor][]string{}
	for name, t := range nn.StateDict(model) {
		names[t] = append(names[t], name)
	}
	layers := map[*nn.Linear]int{} // how many paths each has
	for _, module := range nn.Match(model, "**") {
		if layer, ok := module.(*nn.Linear); ok {
			layers[layer]++
		}
	}
	for _, plan := range plans {
		if plan.dim == uncut {
			continue
		}
		for path, module := range nn.Match(model, plan.pattern) {
			layer, ok := module.(*nn.Linear)
			earlier := slices.IndexFunc(cuts, func(c cut) bool { return c.layer == layer })
			switch {
			case !ok:
				native.Fail("%q is a %T, and only an *nn.Linear can be split", path, module)
			case earlier >= 0 && cuts[earlier].path != path && cuts[earlier].dim == plan.dim: // a layer that is used twice
				continue
			case earlier >= 0 || placement.ShareOf(layer.Weight).Placement != nil:
				native.Fail("%q is split or sharded already: name each layer once, and split before Prepare", path)
			case len(names[layer.Weight]) == 0:
				native.Fail("the weight of %q is parametrised, and cannot be split", path)
			case len(names[layer.Weight]) > layers[layer]:
				native.Fail("the weight of %q is tied, as %q, and cannot be split", path, slices.Sorted(slices.Values(names[layer.Weight])))
			}
			c := cut{path: path, layer: layer, dim: plan.dim, spans: plan.spans(path, layer.Weight.Size(plan.dim), group)}
			if group.Size() > 1 {
				c.adapter = adapterOf(path, layer)
			}
			cuts = append(cuts, c)
		}
	}
	hasDim := func(dim int) bool { return slices.ContainsFunc(cuts, func(c cut) bool { return c.dim == dim }) }
	if !hasDim(outputs) || !hasDim(inputs) {
		native.Fail("layers are split in pairs, so it needs both a Column and a Row")
	}
	return cuts
}

// spans returns this rank's features of each fused layer.
func (p Plan) spans(path string, features int, group *dist.Group) (spans []placement.Span) {
	if p.multiple < 1 || len(p.ratios) == 0 || slices.Min(p.ratios) < 1 {
		native.Fail("the plan for %q needs numbers that are at least 1, not Fused%v and InMultiplesOf(%d)", p.pattern, p.ratios, p.multiple)
	}
	sum, start := 0, 0
	for _, ratio := range p.ratios {
		sum += ratio
	}
	if features%(sum*p.multiple) != 0 {
		native.Fail("the %d features of %q are not %v parts in multiples of %d", features, path, p.ratios, p.multiple)
	}
	// Layers in unequal proportions must give each rank those proportions, which only equal shares keep for
	// the Row that follows too.
	runs, ranks := features/sum/p.multiple, group.Size()
	if runs < ranks || runs%ranks != 0 && slices.Max(p.ratios) > 1 {
		native.Fail("%q has %d runs of %d features, which %d ranks cannot share", path, runs, p.multiple, ranks)
	}
	before := func(rank int) int { return rank*(runs/ranks) + min(rank, runs%ranks) }
	for _, ratio := range p.ratios {
		each := ratio * p.multiple
		spans = append(spans, placement.Span{Start: start + before(group.Rank())*each, Length: (before(group.Rank()+1) - before(group.Rank())) * each})
		start += runs * each
	}
	return spans
}

func (c cut) apply(axes *dist.Axes, streams *streams) {
	c.keepPart(c.layer.Weight, axes)
	c.splitAdapter(axes)
	border := border{path: c.path, group: axes.Tensor, streams: streams}
	if c.dim == inputs {
		nn.Wrap(c.layer, "", row{c.layer, border})
		return
	}
	if c.layer.Bias != nil {
		c.keepPart(c.layer.Bias, axes)
	}
	nn.Wrap(c.layer, "", column{border})
}

func (c cut) keepPart(param *torch.Tensor, axes *dist.Axes) {
	whole, shape := param.Detach(), param.Shape()
	shape[c.dim] = 0
	for _, span := range c.spans {
		shape[c.dim] += span.Length
	}
	part, at := deferred.EmptyLike(whole, shape), 0
	for _, span := range c.spans {
		deferred.Assign(part.Narrow(c.dim, at, span.Length), whole.Narrow(c.dim, span.Start, span.Length))
		at += span.Length
	}
	placement.Set(param, placement.Placement{Whole: whole.Shape(), Dim: c.dim, Spans: c.spans, Primary: axes.Data.Rank() == 0})
	param.SetGrad(nil)
	param.SetData(part)
}
