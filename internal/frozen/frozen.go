// Package frozen tells whether the weights that a checkpoint leaves out are still the ones that it was trained on.
//
// A digest is a sum over a tensor's elements, each weighted by its place in the whole tensor. So ranks can add up
// those of their own shards, on their own devices, and get the same number on any mesh. It finds mistakes, not forgeries.
package frozen

import (
	"context"
	"fmt"
	"math/rand/v2"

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
	d := &Digests{ByName: map[string]string{}}
	for i, t := range tensors {
		d.names = append(d.names, t.Name)
		d.ByName[t.Name] = fmt.Sprintf("%v %08x", placement.ShareOf(t.Tensor).Whole, int64(sums[i])%modulus)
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
