package nn

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Layers pass every argument by position, which costs less than package aten's named options.

var opAsStrided = native.NewOp("aten::as_strided")

// call runs an operator that returns one tensor.
func call(op *native.Func, args ...any) *torch.Tensor {
	c := op.Begin()
	for _, arg := range args {
		c.Value(arg)
	}
	c.Run()
	defer c.End()
	return (*torch.Tensor)(c.NextTensor())
}

// byRank returns an operator's 1d, 2d and 3d forms, at those indices.
func byRank(name, overload string) [4]*native.Func {
	op := func(rank string) *native.Func { return native.NewOp("aten::" + name + rank + overload) }
	return [4]*native.Func{1: op("1d"), 2: op("2d"), 3: op("3d")}
}

func notConstructed(layer string) {
	native.Fail("%s: this layer has no settings: make it with a constructor, not a struct literal", layer)
}
