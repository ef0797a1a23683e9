package ddp

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

// holding is what one rank has of an optimizer's state.
type holding struct {
	Values  []byte
	Pieces  []piece
	Problem string
}

// piece is one tensor of a holding.
type piece struct {
	Key   string
	DType torch.DType
	Shape []int // of the whole
	// Count is 0 unless the tensor is a row of the whole's elements, from First on.
	First, Count int
}

// ExtractState returns, on rank 0 and on the CPU, the state that opt would have without sharding.
// The other ranks get just their own share, so that saving does not cost them the memory that
// sharding saves. Every rank must call it.
func (s *ShardedStrategy) ExtractState(ctx context.Context, opt optim.Optimizer) (state torch.State, err error) {
	e := &s.engine
	err = e.do("ExtractState", func() error {
		if e.alone() {
			state, err = opt.State()
			return err
		}
		var mine holding
		if err := torch.Try(func() { state, mine = s.holding(opt) }); err != nil {
			mine.Problem = err.Error()
		}
		all, err := dist.AllGatherValues(ctx, e.group, mine)
		if err != nil {
			return err
		}
		for r, theirs := range all {
			if theirs.Problem != "" {
				return fmt.Errorf("on rank %d: %s", e.group.WorldRanks()[r], theirs.Problem)
			}
			if !bytes.Equal(theirs.Values, all[0].Values) {
				return fmt.Errorf("the optimizer's Values are %s on rank %d but %s on rank %d; whatever belongs to one parameter must be among its Tensors",
					all[0].Values, e.group.WorldRanks()[0], theirs.Values, e.group.WorldRanks()[r])
			}
		}
		return e.together(ctx, "gathering an optimizer's state", func() {
			whole := torch.Tidy(func() map[string]*torch.Tensor { return collect(ctx, e.group, all, state.Tensors) })
			if e.group.Rank() == 0 {
				state.Tensors = whole
			}
		})
	})
	if err != nil {
		return torch.State{}, err
	}
	return state, nil
}

func (s *ShardedStrategy) holding(opt optim.Optimizer) (torch.State, holding) {
	o, err := s.lookUp(opt)
	must(err)
	state, err := o.State()
	must(err)
	h := holding{Values: state.Values}
	partOf := o.keyIndex()
	for _, key := range slices.Sorted(maps.Keys(state.Tensors)) {
		p, t := partOf(key), state.Tensors[key]
		switch {
		case p.share == nil:
		case p.cut && t.Dim() > 0:
			h.Pieces = append(h.Pieces, piece{key, t.DType(), p.Tensor.Shape(), p.first, p.share.Numel()})
		default:
			h.Pieces = append(h.Pieces, piece{Key: key, DType: t.DType(), Shape: t.Shape()})
		}
	}
	return state, h
}

// collect moves every piece to rank 0, one at a time. Of a tensor that several ranks have whole,
// such as a count of steps, the first is taken.
func collect(ctx context.Context, group *dist.Group, all []holding, own map[string]*torch.Tensor) map[string]*torch.Tensor {
	whole, seen := map[string]*torch.Tensor{}, map[string]bool{}
	for r, theirs := range all {
		for _, p := range theirs.Pieces {
			if seen[p.Key] && p.Count == 0 {
				continue
			}
			if !seen[p.Key] && group.Rank() == 0 {
				whole[p.Key] = torch.Zeros(p.Shape, p.DType)
			}
			seen[p.Key] = true
			torch.Scope(func() {
				if group.Rank() != 0 {
					if group.Rank() == r {
						must(group.Send(ctx, own[p.Key].Detach().ToDense().To(torch.CPU), 0))
					}
					return
				}
				place := whole[p.Key]
				if p.Count > 0 {
					place = place.View(-1).Narrow(0, p.First, p.Count)
				}
				if r == 0 {
					place.CopyInPlace(own[p.Key].Detach().ToDense())
				} else {
					must(group.Recv(ctx, place, r))
				}
			})
		}
	}
	return whole
}

// ReplaceState loads this rank's share of a state that [ShardedStrategy.ExtractState] returned on
// rank 0 of any number of ranks, or that an unsharded optimizer saved. It also takes back what
// ExtractState returned on this rank. It does not communicate, and changes nothing if it fails.
func (s *ShardedStrategy) ReplaceState(_ context.Context, opt optim.Optimizer, state torch.State) error {
	e := &s.engine
	return e.do("ReplaceState", func() error {
		if e.alone() {
			return opt.LoadState(state)
		}
		o, err := s.lookUp(opt)
		if err != nil {
			return err
		}
		return o.load(state, e.group.Rank() != 0)
	})
}

func (o *shardedOptimizer) load(state torch.State, mayBeShare bool) (err error) {
	torch.Scope(func() {
		mine := torch.State{Tensors: map[string]*torch.Tensor{}, Values: state.Values}
		partOf := o.keyIndex()
		for _, key := range slices.Sorted(maps.Keys(state.Tensors)) {
			p, t := partOf(key), state.Tensors[key]
			switch {
			case t == nil:
				native.Fail("%q is nil", key)
			case !p.cut || t.Dim() == 0:
			case slices.Equal(t.Shape(), p.Tensor.Shape()):
				if p.share != nil {
					t = t.Detach().ToDense().Reshape(-1).Narrow(0, p.first, p.share.Numel())
				}
			case !mayBeShare || p.share == nil || !slices.Equal(t.Shape(), p.share.Shape()):
				native.Fail("%q has shape %v, but its parameter has shape %v", key, t.Shape(), p.Tensor.Shape())
			}
			if p.share != nil {
				mine.Tensors[key] = t
			}
		}
		err = o.LoadState(mine)
	})
	return err
}

// keyIndex returns a function that finds the parameter of a key "<name>.<slot>", or panics.
func (o *shardedOptimizer) keyIndex() func(key string) *part {
	byName := make(map[string]*part, len(o.parts))
	for _, p := range o.parts {
		byName[p.Name] = p
	}
	return func(key string) *part {
		name := key
		for byName[name] == nil || name == key {
			dot := strings.LastIndexByte(name, '.')
			if dot < 0 {
				native.Fail("%q belongs to none of this optimizer's parameters: a key must be \"<parameter name>.<slot>\"", key)
			}
			name = name[:dot]
		}
		return byName[name]
	}
}

// must passes an error to the enclosing torch.Try.
func must(err error) {
	if err != nil {
		native.Fail("%w", err)
	}
}
