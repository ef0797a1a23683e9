package nn

import (
	"reflect"

	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

// Clone returns a copy of a model with parameters, buffers and modes of its own, and no gradients.
// What was tied stays tied within the copy. Other fields, and those tagged "-", are copied as an
// assignment would. Wrappers are cloned too, except those that a run attached, such as SyncBatchNorm:
// the copy of a prepared model is local to its rank. Copying a fully sharded model gathers it, so every
// rank must do so.
func Clone[Model any](model Model) Model {
	survey(model) // refuses what a copy would silently share
	c := cloner{map[tree.Place]reflect.Value{}, handles{}}
	torch.NoGrad(func() { torch.Scope(func() { c.separate(reflect.ValueOf(&model).Elem(), "") }) })
	return model
}

type cloner struct {
	copies  map[tree.Place]reflect.Value // by original
	handles handles
}

// separate replaces the parts that a variable shares with the original.
func (c cloner) separate(v reflect.Value, _ string) {
	if !worthVisiting(v.Type()) || v.IsZero() {
		return
	}
	if v.Type() == tensorType {
		v.Set(reflect.ValueOf(c.handles.first(v.Interface().(*torch.Tensor))))
	}
	at, refers := tree.PlaceOf(v)
	known, copied := c.copies[at]
	switch {
	case v.Type() == hooksType:
		h := v.Addr().Interface().(*Hooks)
		h.chain = c.chain(h.chain)
	case v.Kind() == reflect.Struct:
		for _, f := range fieldsOf(v.Type()) {
			if !f.hidden {
				c.separate(tree.Field(v, f.index), "")
			}
		}
	case !refers:
		tree.Edit(v, "", c.separate)
	case copied:
		v.Set(known)
	case v.Type() == tensorType && parametrizedOf(v.Interface().(*torch.Tensor)) != nil:
		t := v.Interface().(*torch.Tensor)
		behind := parametrizedOf(t)
		c.separate(reflect.ValueOf(&behind).Elem(), "")
		c.copies[at] = reflect.ValueOf(behind.placeholder(t))
		v.Set(c.copies[at])
	case v.Type() == tensorType:
		t := v.Interface().(*torch.Tensor)
		own := t.Clone().SetRequiresGrad(t.RequiresGrad()).Keep()
		if isLearnable(t) {
			markLearnable(own)
		}
		if split := placement.Of(t); split != nil {
			placement.Set(own, *split)
		}
		c.copies[at] = reflect.ValueOf(own)
		v.Set(c.copies[at])
	case v.Kind() != reflect.Pointer || isModule(v.Type().Elem()) || holdsState(v, v.Type().Elem().PkgPath()):
		own := tree.ShallowCopy(v)
		c.pair(v, own)
		v.Set(own)
		tree.Edit(own, "", c.separate)
	}
}

func (c cloner) chain(original *chain) *chain {
	module := original.module
	c.separate(reflect.ValueOf(&module).Elem(), "")
	var links []*link
	for _, l := range original.links {
		if l.cloned {
			copied := *l
			c.separate(reflect.ValueOf(&copied.wrapper).Elem(), "")
			links = append(links, &copied)
		}
	}
	return newChain(module, links)
}

// pair records a shallow copy, so that pointers to the original, or to a field or element in it, lead
// to the copy's.
func (c cloner) pair(original, copied reflect.Value) {
	if at, refers := tree.PlaceOf(original); refers {
		c.copies[at] = copied
	}
	if original.Kind() == reflect.Slice {
		c.pairElements(original, copied)
	}
	if original.Kind() != reflect.Pointer {
		return
	}
	if keepsHooksAside[original.Type().Elem()] {
		if wrappers := chainOf(original.Interface().(hooked)); wrappers != nil {
			copied.Interface().(hooked).hooks(true).chain = c.chain(wrappers)
		}
	}
	original, copied = original.Elem(), copied.Elem()
	if original.Kind() == reflect.Array {
		c.pairElements(original, copied)
	}
	if original.Kind() == reflect.Struct {
		for _, f := range fieldsOf(original.Type()) {
			c.pair(tree.Field(original, f.index).Addr(), tree.Field(copied, f.index).Addr())
		}
	}
}

func (c cloner) pairElements(original, copied reflect.Value) {
	if !isModule(original.Type().Elem()) {
		return
	}
	for i := range original.Len() {
		c.pair(original.Index(i).Addr(), copied.Index(i).Addr())
	}
}
