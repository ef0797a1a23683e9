package data

import (
	"reflect"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

// mapTensors returns v with f applied to each non-nil tensor, and leaves v as it was. A tensor's
// name is that of the nearest field or map key.
func mapTensors[V any](v V, f func(name string, t *torch.Tensor) *torch.Tensor) V {
	rewriter{tensor: f}.run(&v)
	return v
}

var (
	tensorType = reflect.TypeFor[*torch.Tensor]()
	tensors    = tree.Search{Target: func(t reflect.Type) (tree.Presence, bool) { return tree.Declared, t == tensorType }}
)

// rewriter replaces the tensors in a value. It copies only the containers that lead to a new one.
type rewriter struct {
	tensor func(name string, t *torch.Tensor) *torch.Tensor
	other  func(name string, v reflect.Value) // optional: sees the leaves that are not tensors

	open     *container
	replaced int // tensors so far
}

// container is a pointer, slice or map that is being visited.
type container struct {
	place  tree.Place
	outer  *container
	cyclic bool
}

func (r rewriter) run(pointer any) { r.rewrite(reflect.ValueOf(pointer).Elem(), "") }

// rewrite changes v, which is addressable and not shared.
func (r *rewriter) rewrite(v reflect.Value, name string) {
	at, refers := tree.PlaceOf(v)
	switch {
	case tensors.In(v.Type()) == tree.Absent:
		if r.other != nil {
			r.other(name, v)
		}
	case (refers || v.Kind() == reflect.Interface) && v.IsNil():
	case v.Type() == tensorType:
		old := v.Interface().(*torch.Tensor)
		if replacement := r.tensor(name, old); replacement != old {
			v.Set(reflect.ValueOf(replacement))
			r.replaced++
		}
	case refers:
		r.rewriteShared(v, at, name)
	default:
		tree.Edit(v, name, r.rewrite)
	}
}

// rewriteShared is for a pointer, slice or map, whose contents others may hold too.
func (r *rewriter) rewriteShared(v reflect.Value, at tree.Place, name string) {
	for c := r.open; c != nil; c = c.outer {
		if c.place == at {
			c.cyclic = true
			return
		}
	}
	entered, before := &container{place: at, outer: r.open}, r.replaced
	copied := tree.ShallowCopy(v)
	r.open = entered
	tree.Edit(copied, name, r.rewrite)
	r.open = entered.outer
	if r.replaced == before {
		return
	}
	if entered.cyclic { // the way back would lead to the old tensors
		native.Fail("%s, a %s, holds tensors and contains itself: a batch cannot", describe(name), v.Type())
	}
	v.Set(copied)
}

// plainName lets the key attention_mask and the field AttentionMask be the same name.
func plainName(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

func describe(name string) string {
	if name == "" {
		return "the value"
	}
	return "field " + name
}
