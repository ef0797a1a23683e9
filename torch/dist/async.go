package dist

import (
	"context"
	"fmt"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	workDone = native.NewFunc("work.done")
	workWait = native.NewFunc("work.wait")
)

// Work is an operation that has been started. It keeps its place in the group's order of calls, and
// matches the waiting form of the same call on another rank. Its tensors must not be changed, nor
// those that it writes be read, until Wait has returned; they may be freed.
//
// The context of the call that starts it covers the start only. That waits for other ranks only for
// tensors on a GPU, when it compares the ranks' calls.
type Work struct {
	group  *Group
	kind   kind
	makes  bool // whether this rank gets new tensors
	object *native.Object
	err    error // from starting

	once   sync.Once
	result []*torch.Tensor
}

func (g *Group) start(ctx context.Context, o operation, tensors ...*torch.Tensor) *Work {
	w := &Work{group: g, kind: o.kind}
	w.makes = o.kind == allGather || o.kind == allToAll || o.kind == gather && o.root == g.Rank()
	w.err = g.call(ctx, o.kind, startOperation,
		func(c *native.Call) { o.put(c, tensors) },
		func(c *native.Call) { w.object = c.Next().(*native.Object) })
	return w
}

// Done reports whether Wait would return at once.
func (w *Work) Done() bool {
	v, err := workDone.Try(w.object)
	return err != nil || v.Bool(0) // it never started, or has been waited for
}

// Wait waits for the operation, and returns the tensors that its waiting form would, if any. If ctx
// ends first, the group fails. Further calls return the same. On NCCL it is the current CUDA stream
// that waits, rather than the caller.
func (w *Work) Wait(ctx context.Context) ([]*torch.Tensor, error) {
	w.once.Do(func() {
		if w.err != nil {
			return
		}
		defer w.object.Free()
		if w.Done() {
			ctx = context.Background() // there is nothing left to cancel
		}
		w.err = w.group.m.wait(ctx, w.kind.String(), func() error {
			v, err := workWait.Try(w.object, w.makes)
			if err != nil {
				return fmt.Errorf("dist: %v: %w", w.kind, err)
			}
			if w.makes {
				w.result = native.As[torch.Tensor](v.Tensors(0))
			}
			return nil
		})
	})
	return w.result, w.err
}

// BarrierAsync starts [Group.Barrier].
func (g *Group) BarrierAsync(ctx context.Context) *Work {
	return g.start(ctx, operation{kind: barrier})
}

// AllReduceAsync starts [Group.AllReduce].
func (g *Group) AllReduceAsync(ctx context.Context, t *torch.Tensor, op Op) *Work {
	return g.start(ctx, operation{kind: allReduce, op: op}, t)
}

// ReduceAsync starts [Group.Reduce].
func (g *Group) ReduceAsync(ctx context.Context, t *torch.Tensor, op Op, root int) *Work {
	return g.start(ctx, operation{reduce, op, root}, t)
}

// BroadcastAsync starts [Group.Broadcast].
func (g *Group) BroadcastAsync(ctx context.Context, t *torch.Tensor, root int) *Work {
	return g.start(ctx, operation{kind: broadcast, root: root}, t)
}

// AllGatherAsync starts [Group.AllGather].
func (g *Group) AllGatherAsync(ctx context.Context, t *torch.Tensor) *Work {
	return g.start(ctx, operation{kind: allGather}, t)
}

// AllGatherIntoAsync starts [Group.AllGatherInto].
func (g *Group) AllGatherIntoAsync(ctx context.Context, whole, part *torch.Tensor) *Work {
	return g.start(ctx, operation{kind: allGatherInto}, whole, part)
}

// GatherAsync starts [Group.Gather].
func (g *Group) GatherAsync(ctx context.Context, t *torch.Tensor, root int) *Work {
	return g.start(ctx, operation{kind: gather, root: root}, t)
}

// ScatterAsync starts [Group.Scatter].
func (g *Group) ScatterAsync(ctx context.Context, t *torch.Tensor, parts []*torch.Tensor, root int) *Work {
	return g.start(ctx, operation{kind: scatter, root: root}, g.scattered(t, parts, root)...)
}

// ReduceScatterAsync starts [Group.ReduceScatter].
func (g *Group) ReduceScatterAsync(ctx context.Context, part, whole *torch.Tensor, op Op) *Work {
	return g.start(ctx, operation{kind: reduceScatter, op: op}, part, whole)
}

// AllToAllAsync starts [Group.AllToAll].
func (g *Group) AllToAllAsync(ctx context.Context, parts []*torch.Tensor) *Work {
	return g.start(ctx, operation{kind: allToAll}, parts...)
}

// SendAsync starts [Group.Send].
func (g *Group) SendAsync(ctx context.Context, t *torch.Tensor, to int) *Work {
	return g.start(ctx, operation{kind: send, root: to}, t)
}

// RecvAsync starts [Group.Recv].
func (g *Group) RecvAsync(ctx context.Context, t *torch.Tensor, from int) *Work {
	return g.start(ctx, operation{kind: recv, root: from}, t)
}
