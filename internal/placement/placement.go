// Package placement says where a rank's tensors lie in the whole tensors of a model.
//
// Tensor parallelism and sharding each leave a rank with a part of a parameter, and the two combine.
// Whatever saves, loads or measures a model must know which part. Those get nothing but tensors, with
// no way back to a strategy, so a placement is attached to the tensor itself.
package placement

import (
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Span is a range along one dimension.
type Span struct{ Start, Length int }

// Placement describes a tensor that is a part of a whole one.
type Placement struct {
	Whole []int // the whole's shape

	// Spans, unless nil, are what tensor parallelism has left this rank of dimension Dim, end to end.
	Dim   int
	Spans []Span
	// Run, unless nil, is the range of those elements, in row-major order, that a flat shard has.
	Run *Span

	// Primary is true on just one of the ranks that have these same elements.
	Primary bool
}

// Store is where a fully sharded parameter keeps its elements. Reading the parameter is a collective.
type Store struct {
	Shard *torch.Tensor // nil if other ranks have all of it
	// Gathered means that for now every rank has the parameter, as if it were not sharded.
	Gathered bool
	// Invalidate must be called with the parameter, on every rank, when a shard is written to.
	Invalidate func(param *torch.Tensor)
}

var (
	placements native.Table[*Placement]
	stores     native.Table[*Store]
)

// Set attaches a placement to a tensor.
func Set(t *torch.Tensor, p Placement) { placements.Set((*native.Tensor)(t), &p) }

// Of returns nil for a tensor that operators see whole.
func Of(t *torch.Tensor) *Placement { return placements.Get((*native.Tensor)(t)) }

// SetStore marks a parameter as fully sharded.
func SetStore(param *torch.Tensor, s *Store) { stores.Set((*native.Tensor)(param), s) }

// StoreOf returns nil unless a parameter is fully sharded.
func StoreOf(param *torch.Tensor) *Store { return stores.Get((*native.Tensor)(param)) }

// SetShard places a shard of a parameter, which is a run of its elements or, with none, all of them.
// firstReplica and firstOfTensorGroup say where this rank is in the mesh.
func SetShard(shard, param *torch.Tensor, run *Span, firstReplica, firstOfTensorGroup bool) {
	p := Placement{Whole: param.Shape()}
	if split := Of(param); split != nil {
		p = *split
	}
	p.Run = run
	p.Primary = firstReplica && (firstOfTensorGroup || p.Spans != nil)
	Set(shard, p)
}

// String is the same on ranks that have the same elements.
func (p *Placement) String() (text string) {
	for _, span := range p.Spans {
		text += fmt.Sprintf("[%d:%d of dimension %d]", span.Start, span.Start+span.Length, p.Dim)
	}
	if p.Run != nil {
		text += fmt.Sprintf("[elements %d:%d]", p.Run.Start, p.Run.Start+p.Run.Length)
	}
	return text
}

// Share is what this rank has of a tensor. Making and reading one involves no other rank.
type Share struct {
	Whole []int
	Local *torch.Tensor // nil if it has nothing
	// Placement is nil if every rank has the whole.
	Placement *Placement
}

// ShareOf returns this rank's share of any tensor.
func ShareOf(t *torch.Tensor) Share {
	share := Share{Whole: t.Shape(), Local: t, Placement: Of(t)}
	if share.Placement != nil {
		share.Whole = share.Placement.Whole
	}
	if store := StoreOf(t); store != nil && !store.Gathered && t.Numel() > 0 {
		share.Local = store.Shard
		share.Placement = &Placement{Whole: share.Whole}
		if store.Shard != nil {
			share.Placement = Of(store.Shard)
		}
	}
	return share
}

// ShareLike returns the share of a tensor that goes with a parameter, such as a slot of an optimizer.
// One of another shape, such as a count of steps, is whole.
func ShareLike(t, param *torch.Tensor) Share {
	if p := Of(param); p != nil && slices.Equal(t.Shape(), param.Shape()) {
		return Share{p.Whole, t, p}
	}
	return Share{Whole: t.Shape(), Local: t}
}

// Changed must be called on every rank after a write to its share of a tensor.
func Changed(t *torch.Tensor) {
	if store := StoreOf(t); store != nil && !store.Gathered {
		store.Invalidate(t)
	}
}
