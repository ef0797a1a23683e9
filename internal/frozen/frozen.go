// Package frozen tells whether the weights that a checkpoint leaves out are still the ones that it was trained on.
//
// A digest is a sum over a tensor's elements, each weighted by its place in the whole tensor. So ranks can add up
// those of their own shards, on their own devices, and get the same number on any mesh. It finds mistakes, not forgeries.
package frozen

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Checkpoints hold digests, so these numbers and the formula can never change.
const (
	modulus    = 1<<31 - 1
	weightBits = 20
)

// atOnce is how many elements are widened to 64 bits at a time.
const atOnce = 1 << 21

// Digests is a part of a checkpoint whose load only compares.
type Digests struct {
	names  []string // in the model's order
	byName map[string]string
}

// Digest must be called by every rank of the group, with the same names.
func Digest(ctx context.Context, group *dist.Group, tensors []torch.NamedTensor) (*Digests, error) {
	sums := make([]float64, len(tensors))
	err := attempt.Do(func() error {
		for i, t := range tensors {
			torch.Scope(func() { sums[i] = ownSum(placement.ShareOf(t.Tensor), group.Rank() == 0) })
		}
		return nil
	})
	count := comm.Fact{Subject: "the number of frozen parameters", Value: fmt.Sprint(len(tensors))}
	if err := (*comm.Group)(group).Agree(ctx, []comm.Fact{count}, err); err != nil {
		return nil, err
	}
	if err := group.AllReduceFloats(ctx, sums, dist.Sum); err != nil {
		return nil, err
	}
	d := &Digests{byName: map[string]string{}}
	for i, t := range tensors {
		d.names = append(d.names, t.Name)
		d.byName[t.Name] = fmt.Sprintf("%v %08x", placement.ShareOf(t.Tensor).Whole, int64(sums[i])%modulus)
	}
	return d, nil
}

// ownSum leaves out the elements that another rank counts.
func ownSum(share placement.Share, first bool) float64 {
	if share.Placement == nil && !first || share.Placement != nil && !share.Placement.Primary {
		return 0
	}
	var sums []*torch.Tensor
	for _, piece := range share.Pieces() {
		view, offset := piece.View.ToDense(), piece.Offset
		if view.Dim() == 0 {
			view, offset = view.Unsqueeze(0), []int{0}
		}
		if view.Numel() == 0 {
			continue
		}
		weights := make([]*torch.Tensor, view.Dim())
		for dim := range weights {
			weights[dim] = placeWeights(dim, offset[dim], view.Size(dim)).To(view.Device())
		}
		rows := max(1, atOnce/(view.Numel()/view.Size(0)))
		rowWeights := weights[0].Split(rows, 0)
		for i, slab := range view.Split(rows, 0) {
			weights[0] = rowWeights[i]
			sums = append(sums, torch.Tidy(func() *torch.Tensor { return weightedSum(slab, weights) }))
		}
	}
	if len(sums) == 0 {
		return 0
	}
	return torch.Stack(sums, 0).Sum().RemainderScalar(modulus).Item()
}

func placeWeights(dim, start, count int) *torch.Tensor {
	weights := make([]int64, count)
	var source rand.PCG
	for i := range weights {
		source.Seed(uint64(start+i), uint64(dim))
		weights[i] = 1 + int64(source.Uint64()>>(64-weightBits))
	}
	return torch.FromSlice(weights)
}

// weightedSum folds one dimension at a time, from the last. No step overflows 64 bits.
func weightedSum(x *torch.Tensor, weights []*torch.Tensor) *torch.Tensor {
	if x.DType().IsComplex() {
		x = x.Abs()
	}
	small := x.DType().IsFloatingPoint()
	if small {
		x = x.To(torch.BFloat16).ViewDType(torch.Int16).To(torch.Int64)
	} else {
		x = x.To(torch.Int64).RemainderScalar(modulus)
	}
	for dim := len(weights) - 1; dim >= 0; dim-- {
		x.MulInPlace(weights[dim])
		if !small {
			x = x.RemainderScalar(modulus)
		}
		x = x.Sum(torch.Dim(dim)).RemainderScalar(modulus)
		small = false
	}
	return x
}

// Changed reports whether an earlier call gave a tensor another digest.
func (d *Digests) Changed(name string, earlier *Digests) bool {
	old, known := earlier.byName[name]
	return known && old != d.byName[name]
}

// Drop leaves a tensor out.
func (d *Digests) Drop(name string) {
	d.names = slices.DeleteFunc(d.names, func(other string) bool { return other == name })
	delete(d.byName, name)
}

// State implements checkpoint.Stateful.
func (d *Digests) State() (torch.State, error) {
	values, err := json.Marshal(d.byName)
	return torch.State{Values: values}, err
}

// LoadState fails unless the frozen weights are the saved run's.
func (d *Digests) LoadState(state torch.State) error {
	const advice = "load the same base model before resuming, or start a new run in another folder"
	var saved map[string]string
	if err := json.Unmarshal(state.Values, &saved); err != nil {
		return err
	}
	var differing []string
	for _, name := range d.names {
		if saved[name] != d.byName[name] {
			differing = append(differing, name)
		}
	}
	if len(differing) > 0 {
		return fmt.Errorf("it was trained on a different base: %d of %d frozen parameters differ, such as %q; %s", len(differing), len(d.names), differing[0], advice)
	}
	if len(saved) != len(d.names) {
		return fmt.Errorf("it was trained on a different base, which had %d frozen parameters and not %d; %s", len(saved), len(d.names), advice)
	}
	return nil
}
