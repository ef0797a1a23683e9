package native

import (
	"slices"
	"sync/atomic"
	"weak"
)

// A scope lists the tensors that were made in it, and frees them with one native call at its end. That
// is far cheaper than giving each a cleanup for the garbage collector to run.
//
// But the list also keeps the dead ones reachable, so a long computation in one scope would hold every
// temporary that it ever made. Therefore, when native memory has grown enough to call for a collection,
// a scope loosens its grip: it gives its tensors cleanups, and refers to them weakly. The collector then
// takes those that the program has dropped, and the scope's end still frees the others. A step that
// stays within its usual memory never pays for this.
//
// Which scope owns a tensor is recorded in the tensor. The lists may also name tensors that have since
// been freed, kept or moved outward, and those are passed over.
type scope struct {
	owner  uint64 // its number, as a handle's state has it
	strong []*Tensor
	weak   []weak.Pointer[Tensor]
}

var scopesMade atomic.Uint64

// scopes are those of one goroutine. They are kept for reuse, with their numbers and their lists' capacity.
type scopes struct {
	// stack[depth] is the innermost. stack[0] only receives what the outermost one spares.
	stack []*scope
	depth int

	collections uint64    // how many had been forced when it last looked
	garbage     []uintptr // kept for its capacity
}

// Scope runs f, and then frees the tensors that this goroutine made in it. Those that f passes to
// spare move outward instead: to the enclosing scope, or to the garbage collector.
func Scope(f func(s Spare)) {
	l, outermost := enter()
	if outermost {
		defer l.leave()
	}
	l.open()
	defer l.close()
	f(Spare{l})
}

// Spare moves tensors out of the scope that it was given to.
type Spare struct{ local *local }

// Tensor spares x if the scope owns it.
func (s Spare) Tensor(x *Tensor) {
	inner, outer := s.local.innermost(), s.local.stack[s.local.depth-1]
	if x != nil && x.handle.move(inner.owner, outer.owner) {
		outer.add(x)
	}
}

func (s *scopes) innermost() *scope { return s.stack[s.depth] }

func (s *scopes) open() {
	if s.depth == 0 {
		s.collections = collections.Load()
	}
	s.depth++
	for len(s.stack) <= s.depth {
		s.stack = append(s.stack, &scope{owner: scopesMade.Add(1) << 32})
	}
}

func (s *scopes) close() {
	garbage := s.innermost().disownAll(s.garbage[:0])
	s.depth--
	if len(garbage) > 0 {
		s.garbage = nil // a destructor may call back into Go and open a scope
		releaseMany(garbage)
		liveTensors.Add(-int64(len(garbage)))
		s.garbage = garbage
	}
	if s.depth == 0 {
		s.stack[0].keepAll()
	}
}

// loosen lets the garbage collector have the dead tensors of every open scope.
func (s *scopes) loosen(which func(*Tensor) bool) {
	for i := 1; i <= s.depth; i++ {
		s.stack[i].loosen(which)
	}
}

// followCollections loosens the scopes once after each forced collection. Only their own goroutine may
// touch them, and it may never be the one that starts a collection.
func (s *scopes) followCollections() {
	if count := collections.Load(); count != s.collections {
		s.collections = count
		s.loosen(onHost)
	}
}

// onHost picks the tensors that may go at any time. Those on a GPU go only if it runs out of memory: a
// collection in each step would let its queue run dry, and another stream may still be reading them.
func onHost(x *Tensor) bool { return x.handle.gpu.bytes() == 0 }

func anywhere(*Tensor) bool { return true }

const (
	minPruned = 1 << 10 // a shorter list is not worth pruning
	// maxStrong is for tensors too small to show in the count of native bytes.
	maxStrong = minGrowth / tensorOverhead / 2
)

func (s *scope) add(x *Tensor) {
	if len(s.strong) == cap(s.strong) && len(s.strong) >= minPruned {
		s.prune()
	}
	s.strong = append(s.strong, x)
}

// prune leaves at least half of the list's capacity free, so that its cost is constant for each tensor.
func (s *scope) prune() {
	s.strong = slices.DeleteFunc(s.strong, func(x *Tensor) bool { return !x.handle.ownedBy(s.owner) })
	if len(s.strong) >= maxStrong {
		s.loosen(onHost)
	}
	s.strong = slices.Grow(s.strong, len(s.strong))
}

func (s *scope) loosen(which func(*Tensor) bool) {
	s.weak = slices.DeleteFunc(s.weak, func(w weak.Pointer[Tensor]) bool {
		x := w.Value()
		return x == nil || !x.handle.ownedBy(s.owner)
	})
	s.strong = slices.DeleteFunc(s.strong, func(x *Tensor) bool {
		if !which(x) {
			return false
		}
		if x.handle.ownedBy(s.owner) && x.handle.hold("tensor") == nil {
			x.handle.collectLater()
			x.handle.letGo()
			s.weak = append(s.weak, weak.Make(x))
		}
		return true
	})
}

// tighten undoes loosen, for the tensors that are still reachable.
func (s *scope) tighten() {
	for _, w := range s.weak {
		if x := w.Value(); x != nil {
			s.strong = append(s.strong, x)
		}
	}
	s.weak = nil
}

// disownAll empties the scope, and appends the references that the caller must release.
func (s *scope) disownAll(garbage []uintptr) []uintptr {
	s.tighten()
	for _, x := range s.strong {
		if x.handle.disown(owners, s.owner) {
			x.handle.stopCleanup()
			garbage = append(garbage, x.handle.address)
		}
	}
	s.empty()
	return garbage
}

// keepAll empties the scope into the garbage collector's hands.
func (s *scope) keepAll() {
	s.tighten()
	for _, x := range s.strong {
		_ = x.handle.keep() // fails only if it was freed by hand
	}
	s.empty()
}

func (s *scope) empty() {
	clear(s.strong)
	s.strong = s.strong[:0]
}
