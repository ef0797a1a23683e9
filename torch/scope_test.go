package torch_test

import (
	"iter"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/torch"
)

func one() *torch.Tensor { return torch.Ones(nil) }

func alive(list ...*torch.Tensor) (states []bool) {
	for _, x := range list {
		states = append(states, torch.Try(func() { x.Item() }) == nil)
	}
	return states
}

func TestScopesNestAndKeepEscapesThemAll(t *testing.T) {
	before := one()
	var outer, inner, kept, moved, foreign *torch.Tensor
	torch.Scope(func() {
		outer = one()
		torch.Scope(func() {
			inner, kept = one(), one().Keep().Keep()
			var other sync.WaitGroup
			other.Go(func() { foreign = one() })
			other.Wait()
		})
		moved = torch.Tidy(func() *torch.Tensor { return torch.Tidy(one) })
		torch.Scope(func() { torch.Tidy(func() *torch.Tensor { return outer }) })
		assert.Equal(t, []bool{true, false, true}, alive(outer, inner, moved))
	})
	assert.Equal(t, []bool{true, false, false, true, true}, alive(before, outer, moved, kept, foreign))
	assert.ErrorContains(t, torch.Try(func() { outer.Keep() }), "freed")
}

func TestTidyFindsTensorsAnywhereInItsResult(t *testing.T) {
	type node struct {
		next   *node
		hidden any
		ByName map[string][1]*torch.Tensor
		List   tensors
	}
	var dropped *torch.Tensor
	n := torch.Tidy(func() *node {
		twice := one()
		dropped = one()
		n := &node{hidden: one(), ByName: map[string][1]*torch.Tensor{"a": {one()}}, List: tensors{twice, nil, twice}}
		n.next = n
		return n
	})
	assert.Equal(t, []bool{true, true, true, false}, alive(n.hidden.(*torch.Tensor), n.ByName["a"][0], n.List[0], dropped))
	assert.Nil(t, torch.Tidy(func() any { return nil }))
}

func TestAScopeFreesWhenItsBodyPanics(t *testing.T) {
	var x *torch.Tensor
	assert.Panics(t, func() { torch.Tidy(func() *torch.Tensor { x = one(); panic("stop") }) })
	assert.Equal(t, []bool{false, true}, alive(x, one()))
}

func TestALongScopeThatFreesByHandKeepsTheRest(t *testing.T) {
	collect()
	before := torch.LiveTensors()
	torch.Scope(func() {
		var rest tensors
		for i := range 5000 {
			x := one()
			if i%100 == 0 {
				rest = append(rest, x)
			} else {
				x.Free()
			}
		}
		assert.NotContains(t, alive(rest...), false)
	})
	assert.LessOrEqual(t, torch.LiveTensors(), before)
}

func TestFreeLeavesViewsAndTheGraph(t *testing.T) {
	x := leaf(2)
	y := x.MulScalar(0).Exp()
	view := y.Index(0)
	y.Free()
	y.Free()
	(*torch.Tensor)(nil).Free()
	view.Backward()
	assert.InDelta(t, 1, view.Item(), 0)
	assert.NotNil(t, x.Grad())
}

func TestFreeMayRaceWithUse(t *testing.T) {
	const size = 1 << 15
	collect()
	handles, bytes := torch.LiveTensors(), torch.LiveBytes()
	for round := range 300 {
		var goroutines sync.WaitGroup
		torch.Scope(func() {
			x, using := torch.Ones([]int{size}), make(chan bool, 2)
			for range 2 {
				goroutines.Go(func() {
					using <- true
					err := torch.Try(func() {
						for {
							torch.Scope(func() { assert.InDelta(t, size, x.Sum().Item(), 0) })
						}
					})
					assert.ErrorContains(t, err, "freed tensor")
					torch.Zeros([]int{size}).Free() // overwrites x's memory, if that was released too soon
				})
			}
			<-using
			switch round % 3 { // or else the scope's end frees it
			case 0:
				goroutines.Go(x.Free)
			case 1:
				goroutines.Go(func() { _ = torch.Try(func() { x.Keep().Free() }) })
			}
		})
		goroutines.Wait()
	}
	assert.Equal(t, []any{handles, bytes}, []any{torch.LiveTensors(), torch.LiveBytes()})
}

func TestPullWorksInsideAPinnedFunction(t *testing.T) {
	numbers := func(yield func(*torch.Tensor) bool) {
		for i := 0; yield(torch.Tidy(func() *torch.Tensor { return torch.Full(nil, i) })); i++ {
			torch.NoGrad(func() {})
		}
	}
	torch.Scope(func() {
		next, stop := iter.Pull(numbers)
		defer stop()
		for i := range 3 {
			torch.NoGrad(func() {
				torch.Scope(func() {
					x, _ := next()
					assert.InDelta(t, i, x.Item(), 0)
				})
			})
		}
	})
}
