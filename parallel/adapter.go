package parallel

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

// adapter is the low-rank pair that package lora adds to a layer. Both are nil if the layer has none.
type adapter struct{ down, up *nn.Linear }

// adapterOf refuses any other wrapper with parameters, since nothing says how to divide those.
func adapterOf(path string, layer *nn.Linear) (a adapter) {
	for name, module := range nn.Modules(layer) {
		switch name {
		case "lora_A":
			a.down, _ = module.(*nn.Linear)
		case "lora_B":
			a.up, _ = module.(*nn.Linear)
		}
	}
	if a.down == nil || a.up == nil {
		a = adapter{}
	}
	for _, p := range nn.Parameters(layer) {
		adapts := a.down != nil && (p.Tensor == a.down.Weight || p.Tensor == a.up.Weight)
		if p.Tensor != layer.Weight && p.Tensor != layer.Bias && !adapts {
			native.Fail("a wrapper has given %q the parameter %q, which cannot be split with it: only package lora's can", path, p.Name)
		}
	}
	return a
}

// splitAdapter cuts the factor that has the layer's split dimension. The other sees only a part of the activations.
func (c cut) splitAdapter(axes *dist.Axes) {
	if c.down == nil {
		return
	}
	divided, whole := c.up, c.down
	if c.dim == inputs {
		divided, whole = c.down, c.up
	}
	c.keepPart(divided.Weight, axes)
	sumGradients(axes.Tensor, c.path+"'s adapter", whole)
}
