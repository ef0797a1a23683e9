package ddp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

// chunk describes one tensor of a rank's optimizer state.
type chunk struct {
	Key   string
	DType torch.DType
	Shape []int // of the whole
	// Count is 0 unless the rank has only that many of the whole's elements, from Offset on.
	Offset, Count int
}

// ExtractState returns, on rank 0 and on the CPU, the state that opt would have without sharding.
// The other ranks get just their own shard, so that saving does not cost them the memory that
// sharding saves. Every rank must call it.
func (s *ShardedStrategy) ExtractState(ctx context.Context, opt optim.Optimizer) (state torch.State, err error) {
	e := &s.engine
	err = e.do("ExtractState", func() error {
		if e.alone() {
			state, err = opt.State()
			return err
		}
		var mine []chunk
		problem := torch.Try(func() { state, mine = s.localState(opt) })
		const purpose = "gathering an optimizer's state"
		group := e.comm().For(purpose)
		err := group.Agree(ctx, []comm.Fact{{Subject: "the Values field of the optimizer's state", Value: string(state.Values)}}, problem)
		if errors.Is(err, comm.ErrDiffer) {
			return fmt.Errorf("%w; whatever belongs to one parameter must be among its Tensors", err)
		}
		if err != nil {
			return err
		}
		all, err := comm.AllGatherValues(ctx, group, mine)
		if err != nil {
			return err
		}
		return e.collectively(ctx, purpose, func() {
			whole := torch.Tidy(func() map[string]*torch.Tensor { return collect(ctx, (*dist.Group)(group), all, state.Tensors) })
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

func (s *ShardedStrategy) localState(opt optim.Optimizer) (torch.State, []chunk) {
	o, err := s.lookUp(opt)
	must(err)
	state, err := o.State()
	must(err)
	var chunks []chunk
	paramOf := o.keyIndex()
	for _, key := range slices.Sorted(maps.Keys(state.Tensors)) {
		p, t := paramOf(key), state.Tensors[key]
		switch {
		case p.shard == nil:
		case p.flat && t.Dim() > 0:
			chunks = append(chunks, chunk{key, t.DType(), p.Tensor.Shape(), p.offset, p.shard.Numel()})
		default:
			chunks = append(chunks, chunk{Key: key, DType: t.DType(), Shape: t.Shape()})
		}
	}
	return state, chunks
}

// collect moves every chunk to rank 0, one at a time. Of a tensor that several ranks have whole,
// such as a count of steps, the first is taken.
func collect(ctx context.Context, group *dist.Group, all [][]chunk, own map[string]*torch.Tensor) map[string]*torch.Tensor {
	whole, seen := map[string]*torch.Tensor{}, map[string]bool{}
	for r, theirs := range all {
		for _, p := range theirs {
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
				target := whole[p.Key]
				if p.Count > 0 {
					target = target.View(-1).Narrow(0, p.Offset, p.Count)
				}
				if r == 0 {
					target.CopyInPlace(own[p.Key].Detach().ToDense())
				} else {
					must(group.Recv(ctx, target, r))
				}
			})
		}
	}
	return whole
}

// ReplaceState loads this rank's shard of a state that [ShardedStrategy.ExtractState] returned on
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

// load cuts this rank's shards out of a whole state. With mayBeShard, a tensor may be cut already.
func (o *shardedOptimizer) load(state torch.State, mayBeShard bool) (err error) {
	torch.Scope(func() {
		mine := torch.State{Tensors: map[string]*torch.Tensor{}, Values: state.Values}
		paramOf := o.keyIndex()
		for _, key := range slices.Sorted(maps.Keys(state.Tensors)) {
			p, t := paramOf(key), state.Tensors[key]
			switch {
			case t == nil:
				native.Fail("%q is nil", key)
			case !p.flat || t.Dim() == 0:
			case slices.Equal(t.Shape(), p.Tensor.Shape()):
				if p.shard != nil {
					t = t.Detach().ToDense().Reshape(-1).Narrow(0, p.offset, p.shard.Numel())
				}
			case !mayBeShard || p.shard == nil || !slices.Equal(t.Shape(), p.shard.Shape()):
				native.Fail("%q has shape %v, but its parameter has shape %v", key, t.Shape(), p.Tensor.Shape())
			}
			if p.shard != nil {
				mine.Tensors[key] = t
			}
		}
		err = o.LoadState(mine)
	})
	return err
}

// keyIndex returns a function that finds the parameter of a key "<name>.<slot>", or panics.
func (o *shardedOptimizer) keyIndex() func(key string) *shardedParam {
	byName := make(map[string]*shardedParam, len(o.params))
	for _, p := range o.params {
		byName[p.Name] = p
	}
	return func(key string) *shardedParam {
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
