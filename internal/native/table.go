package native

import (
	"runtime"
	"sync"
	"weak"
)

// Table attaches values to tensors, which have no room for them. Every handle of a tensor finds its
// value, for as long as the handle that it was set through lives. A value must not refer to that handle.
type Table[V any] struct {
	entries sync.Map // *tableEntry[V], by identity
}

type tableEntry[V any] struct {
	handle weak.Pointer[Tensor]
	value  V
}

// Set attaches a value, in place of any other.
func (table *Table[V]) Set(t *Tensor, value V) {
	id, entry := t.Identity(), &tableEntry[V]{weak.Make(t), value}
	table.entries.Store(id, entry)
	runtime.AddCleanup(t, func(id uintptr) { table.entries.CompareAndDelete(id, entry) }, id)
}

// Get returns the zero value for a tensor that has none, or is nil.
func (table *Table[V]) Get(t *Tensor) (value V) {
	id := t.Identity()
	// A tensor that was freed may have left its address to this one.
	if found, ok := table.entries.Load(id); ok && id != 0 && found.(*tableEntry[V]).handle.Value().Identity() == id {
		return found.(*tableEntry[V]).value
	}
	return value
}
