package dist

import (
	"context"
	"fmt"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Op says how a reduction combines the ranks' elements.
type Op int

// The reductions. Average needs floating-point or complex tensors, and complex ones allow only it
// and Sum. On booleans, Sum and Max are "or", and Product and Min are "and".
const (
	Sum     Op = native.Sum
	Average Op = native.Average
	Min     Op = native.Min
	Max     Op = native.Max
	Product Op = native.Product
)

// String returns the name in lower case.
func (op Op) String() string {
	if op < Sum || op > Product {
		return fmt.Sprintf("Op(%d)", int(op))
	}
	return [...]string{"sum", "average", "min", "max", "product"}[op]
}

// Barrier returns once every rank has called it. It does not wait for work queued on a GPU.
func (g *Group) Barrier(ctx context.Context) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.Barrier})
}

// AllReduce replaces t, on every rank, by the element-wise reduction of all ranks' tensors. Every
// rank gets the same bits. With [Sum], t may be sparse.
func (g *Group) AllReduce(ctx context.Context, t *torch.Tensor, op Op) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.AllReduce, Op: comm.Op(op)}, t)
}

// AllReduceFloats is [Group.AllReduce] for a few numbers, such as a loss, a count and a flag. They
// stay on the host, so it never waits for a GPU.
func (g *Group) AllReduceFloats(ctx context.Context, values []float64, op Op) error {
	return g.comm().AllReduceFloats(ctx, values, comm.Op(op))
}

// Reduce is [Group.AllReduce] for root alone. The other ranks' tensors do not change.
func (g *Group) Reduce(ctx context.Context, t *torch.Tensor, op Op, root int) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.Reduce, Op: comm.Op(op), Root: root}, t)
}

// Broadcast copies root's t into every other rank's.
func (g *Group) Broadcast(ctx context.Context, t *torch.Tensor, root int) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.Broadcast, Root: root}, t)
}

// AllGather returns a copy of every rank's t, in rank order. Their shapes may differ.
func (g *Group) AllGather(ctx context.Context, t *torch.Tensor) ([]*torch.Tensor, error) {
	return g.comm().Collect(ctx, comm.Operation{Kind: native.AllGather}, t)
}

// AllGatherInto fills whole with every rank's part, end to end in rank order. The parts have one
// shape. A rank's part may be its own chunk of whole.
func (g *Group) AllGatherInto(ctx context.Context, whole, part *torch.Tensor) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.AllGatherInto}, whole, part)
}

// Gather is [Group.AllGather] for root alone. The other ranks get nil.
func (g *Group) Gather(ctx context.Context, t *torch.Tensor, root int) ([]*torch.Tensor, error) {
	return g.comm().Collect(ctx, comm.Operation{Kind: native.Gather, Root: root}, t)
}

// Scatter copies root's parts[r] into rank r's t. All have one shape. Only root's parts are used.
func (g *Group) Scatter(ctx context.Context, t *torch.Tensor, parts []*torch.Tensor, root int) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.Scatter, Root: root}, g.scattered(t, parts, root)...)
}

func (g *Group) scattered(t *torch.Tensor, parts []*torch.Tensor, root int) []*torch.Tensor {
	if g.Rank() != root {
		parts = nil
	}
	return append([]*torch.Tensor{t}, parts...)
}

// ReduceScatter reduces whole across ranks, cuts the result into equal chunks, and writes chunk
// r to rank r's part. A rank's part may be its own chunk of whole; the rest does not change.
func (g *Group) ReduceScatter(ctx context.Context, part, whole *torch.Tensor, op Op) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.ReduceScatter, Op: comm.Op(op)}, part, whole)
}

// AllToAll sends parts[r] to rank r, and returns what each rank sent to this one, in rank order. The
// parts may differ in their first dimension.
func (g *Group) AllToAll(ctx context.Context, parts []*torch.Tensor) ([]*torch.Tensor, error) {
	return g.comm().Collect(ctx, comm.Operation{Kind: native.AllToAll}, parts...)
}

// Send sends t to another rank, and waits for that rank's [Group.Recv]. Messages from one rank to
// another arrive in order. Two ranks that send to each other must use [Group.SendAsync].
func (g *Group) Send(ctx context.Context, t *torch.Tensor, to int) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.Send, Root: to}, t)
}

// Recv fills t with the next tensor that another rank sends, which must have t's shape and dtype.
func (g *Group) Recv(ctx context.Context, t *torch.Tensor, from int) error {
	return g.comm().Run(ctx, comm.Operation{Kind: native.Recv, Root: from}, t)
}
