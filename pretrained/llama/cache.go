package llama

import (
	"github.com/gallop-ml/gallop/torch"
)

// cache holds each layer's keys and values of the tokens so far. Its rows are padded on the left, so that they all
// grow at the same place.
type cache struct {
	keys, values tensors       // by layer, of shape [rows, heads, capacity, head size]
	length       int           // of what the earlier passes have filled
	padding      *torch.Tensor // how much each row has, or nil if none has any
}

func (c *cache) attend(a *Attention, query, key, value *torch.Tensor) *torch.Tensor {
	queries, device := query.Size(2), query.Device()
	first := 0
	if a.window > 0 {
		first = max(0, c.length-a.window+1)
	}
	keys := c.length + queries - first
	// Under autocast the rotation has widened the keys, and attention would narrow them again at every step.
	key = c.extend(&c.keys[a.layer], key.To(value.DType())).Narrow(2, first, keys)
	value = c.extend(&c.values[a.layer], value).Narrow(2, first, keys)

	allowed := a.reach(queries, keys, device)
	if c.padding != nil {
		if allowed == nil {
			allowed = causalMask(queries, keys, device)
		}
		// Padding sees itself, as a query that sees nothing may give NaN.
		places := torch.Arange(keys, device).AddScalar(first)
		itself := places.Eq(places.Narrow(0, keys-queries, queries).Unsqueeze(1))
		allowed = allowed.LogicalAnd(places.Ge(c.padding.View(-1, 1, 1, 1))).LogicalOr(itself)
	}
	return a.mix(query, key, value, allowed)
}

// extend writes x after what a layer has, and returns the whole store.
func (c *cache) extend(store **torch.Tensor, x *torch.Tensor) *torch.Tensor {
	shape := x.Shape()
	if needed := c.length + shape[2]; *store == nil || (*store).Size(2) < needed {
		shape[2] = needed + max(64, needed/4)
		larger := torch.Empty(shape, x.DType(), x.Device()).Keep()
		if *store != nil {
			larger.Narrow(2, 0, c.length).CopyInPlace((*store).Narrow(2, 0, c.length))
			(*store).Free()
		}
		*store = larger
	}
	(*store).Narrow(2, c.length, x.Size(2)).CopyInPlace(x)
	return *store
}

// keepRows drops the other rows, whose generation has ended.
func (c *cache) keepRows(rows *torch.Tensor) {
	c.each(func(t **torch.Tensor) {
		old := *t
		*t = old.IndexSelect(0, rows).Keep()
		old.Free()
	})
}

func (c *cache) free() {
	c.each(func(t **torch.Tensor) { (*t).Free() })
}

func (c *cache) each(f func(**torch.Tensor)) {
	all := []**torch.Tensor{&c.padding}
	for layer := range c.keys {
		all = append(all, &c.keys[layer], &c.values[layer])
	}
	for _, t := range all {
		if *t != nil {
			f(t)
		}
	}
}
