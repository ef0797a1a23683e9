package dist

import (
	"context"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Barrier returns once every rank has called it. It does not wait for work queued on a GPU.
func (g *Group) Barrier(ctx context.Context) error {
	return g.run(ctx, operation{kind: barrier})
}

// AllReduce replaces t, on every rank, by the element-wise reduction of all ranks' tensors. Every
// rank gets the same bits. With [Sum], t may be sparse.
func (g *Group) AllReduce(ctx context.Context, t *torch.Tensor, op Op) error {
	return g.run(ctx, operation{kind: allReduce, op: op}, t)
}

var reduceFloats = native.NewFunc("dist.reduce_floats")

// AllReduceFloats is [Group.AllReduce] for a few numbers, such as a loss, a count and a flag. They
// stay on the host, so it never waits for a GPU.
func (g *Group) AllReduceFloats(ctx context.Context, values []float64, op Op) error {
	return g.call(ctx, allReduceFloats, reduceFloats, func(c *native.Call) {
		c.Int(int(op))
		c.Int(len(values))
		for _, v := range values {
			c.Float(v)
		}
	}, func(c *native.Call) {
		for i := range values {
			values[i] = c.NextFloat()
		}
	})
}

// Reduce is [Group.AllReduce] for root alone. The other ranks' tensors do not change.
func (g *Group) Reduce(ctx context.Context, t *torch.Tensor, op Op, root int) error {
	return g.run(ctx, operation{reduce, op, root}, t)
}

// Broadcast copies root's t into every other rank's.
func (g *Group) Broadcast(ctx context.Context, t *torch.Tensor, root int) error {
	return g.run(ctx, operation{kind: broadcast, root: root}, t)
}

// AllGather returns a copy of every rank's t, in rank order. Their shapes may differ.
func (g *Group) AllGather(ctx context.Context, t *torch.Tensor) ([]*torch.Tensor, error) {
	return g.collect(ctx, operation{kind: allGather}, t)
}

// AllGatherInto fills whole with every rank's part, end to end in rank order. The parts have one
// shape. A rank's part may be its own stretch of whole.
func (g *Group) AllGatherInto(ctx context.Context, whole, part *torch.Tensor) error {
	return g.run(ctx, operation{kind: allGatherInto}, whole, part)
}

// Gather is [Group.AllGather] for root alone. The other ranks get nil.
func (g *Group) Gather(ctx context.Context, t *torch.Tensor, root int) ([]*torch.Tensor, error) {
	return g.collect(ctx, operation{kind: gather, root: root}, t)
}

// Scatter copies root's parts[r] into rank r's t. All have one shape. Only root's parts are used.
func (g *Group) Scatter(ctx context.Context, t *torch.Tensor, parts []*torch.Tensor, root int) error {
	return g.run(ctx, operation{kind: scatter, root: root}, g.scattered(t, parts, root)...)
}

func (g *Group) scattered(t *torch.Tensor, parts []*torch.Tensor, root int) []*torch.Tensor {
	if g.Rank() != root {
		parts = nil
	}
	return append([]*torch.Tensor{t}, parts...)
}

// ReduceScatter reduces whole across ranks, cuts the result into equal stretches, and writes stretch
// r to rank r's part. A rank's part may be its own stretch of whole; the rest does not change.
func (g *Group) ReduceScatter(ctx context.Context, part, whole *torch.Tensor, op Op) error {
	return g.run(ctx, operation{kind: reduceScatter, op: op}, part, whole)
}

// AllToAll sends parts[r] to rank r, and returns what each rank sent to this one, in rank order. The
// parts may differ in their first dimension.
func (g *Group) AllToAll(ctx context.Context, parts []*torch.Tensor) ([]*torch.Tensor, error) {
	return g.collect(ctx, operation{kind: allToAll}, parts...)
}

// Send sends t to another rank, and waits for that rank's [Group.Recv]. Messages from one rank to
// another arrive in order. Two ranks that send to each other must use [Group.SendAsync].
func (g *Group) Send(ctx context.Context, t *torch.Tensor, to int) error {
	return g.run(ctx, operation{kind: send, root: to}, t)
}

// Recv fills t with the next tensor that another rank sends, which must have t's shape and dtype.
func (g *Group) Recv(ctx context.Context, t *torch.Tensor, from int) error {
	return g.run(ctx, operation{kind: recv, root: from}, t)
}
