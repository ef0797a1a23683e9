package dist

import (
	"context"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Work is an operation that has been started. It keeps its place in the group's order of calls, and
// matches the waiting form of the same call on another rank. Its tensors must not be changed, nor
// those that it writes be read, until Wait has returned; they may be freed.
//
// The context of the call that starts it covers the start only. That waits for other ranks only for
// tensors on a GPU, when it compares the ranks' calls.
type Work comm.Work

func (g *Group) start(ctx context.Context, o comm.Operation, tensors ...*torch.Tensor) *Work {
	return (*Work)(g.comm().Start(ctx, o, tensors...))
}

// Done reports whether Wait would return at once.
func (w *Work) Done() bool { return (*comm.Work)(w).Done() }

// Wait waits for the operation, and returns the tensors that its waiting form would, if any. If ctx
// ends first, the group fails. Further calls return the same. On NCCL it is the current CUDA stream
// that waits, rather than the caller.
func (w *Work) Wait(ctx context.Context) ([]*torch.Tensor, error) {
	return (*comm.Work)(w).Wait(ctx)
}

// BarrierAsync starts [Group.Barrier].
func (g *Group) BarrierAsync(ctx context.Context) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Barrier})
}

// AllReduceAsync starts [Group.AllReduce].
func (g *Group) AllReduceAsync(ctx context.Context, t *torch.Tensor, op Op) *Work {
	return g.start(ctx, comm.Operation{Kind: native.AllReduce, Op: comm.Op(op)}, t)
}

// ReduceAsync starts [Group.Reduce].
func (g *Group) ReduceAsync(ctx context.Context, t *torch.Tensor, op Op, root int) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Reduce, Op: comm.Op(op), Root: root}, t)
}

// BroadcastAsync starts [Group.Broadcast].
func (g *Group) BroadcastAsync(ctx context.Context, t *torch.Tensor, root int) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Broadcast, Root: root}, t)
}

// AllGatherAsync starts [Group.AllGather].
func (g *Group) AllGatherAsync(ctx context.Context, t *torch.Tensor) *Work {
	return g.start(ctx, comm.Operation{Kind: native.AllGather}, t)
}

// AllGatherIntoAsync starts [Group.AllGatherInto].
func (g *Group) AllGatherIntoAsync(ctx context.Context, whole, part *torch.Tensor) *Work {
	return g.start(ctx, comm.Operation{Kind: native.AllGatherInto}, whole, part)
}

// GatherAsync starts [Group.Gather].
func (g *Group) GatherAsync(ctx context.Context, t *torch.Tensor, root int) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Gather, Root: root}, t)
}

// ScatterAsync starts [Group.Scatter].
func (g *Group) ScatterAsync(ctx context.Context, t *torch.Tensor, parts []*torch.Tensor, root int) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Scatter, Root: root}, g.scattered(t, parts, root)...)
}

// ReduceScatterAsync starts [Group.ReduceScatter].
func (g *Group) ReduceScatterAsync(ctx context.Context, part, whole *torch.Tensor, op Op) *Work {
	return g.start(ctx, comm.Operation{Kind: native.ReduceScatter, Op: comm.Op(op)}, part, whole)
}

// AllToAllAsync starts [Group.AllToAll].
func (g *Group) AllToAllAsync(ctx context.Context, parts []*torch.Tensor) *Work {
	return g.start(ctx, comm.Operation{Kind: native.AllToAll}, parts...)
}

// SendAsync starts [Group.Send].
func (g *Group) SendAsync(ctx context.Context, t *torch.Tensor, to int) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Send, Root: to}, t)
}

// RecvAsync starts [Group.Recv].
func (g *Group) RecvAsync(ctx context.Context, t *torch.Tensor, from int) *Work {
	return g.start(ctx, comm.Operation{Kind: native.Recv, Root: from}, t)
}
