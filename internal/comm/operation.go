package comm

import (
	"context"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Op is a dist.Op, and one of package native's reductions.
type Op int

// Kind is one of package native's operations of a process group.
type Kind int

func (k Kind) String() string {
	return [...]string{
		"Barrier", "AllReduce", "Reduce", "Broadcast", "AllGather", "AllGatherInto", "Gather", "Scatter",
		"ReduceScatter", "AllToAll", "Send", "Recv", "BroadcastValue", "AllGatherValues", "AllReduceFloats",
	}[k]
}

var (
	runOperation = native.NewFunc("dist.run")
	reduceFloats = native.NewFunc("dist.reduce_floats")
)

// Operation is a call on tensors, as Request in csrc/src/dist/request.h takes it.
type Operation struct {
	Kind Kind
	Op   Op
	Root int // or the peer of Send and Recv
}

// call makes one native call on the group, and passes it to read. It does not allocate.
func (g *Group) call(ctx context.Context, kind Kind, f *native.Func, args, read func(*native.Call)) error {
	return g.Guard(ctx, kind.String(), func() error {
		err := torch.Try(func() {
			c := f.Begin()
			c.Value(g.m.object.Load())
			c.String(g.purpose)
			args(c)
			c.Run()
			read(c)
			c.End()
		})
		if err != nil {
			return fmt.Errorf("dist: %v: %w", kind, err)
		}
		return nil
	})
}

func (o Operation) put(c *native.Call, tensors []*torch.Tensor) {
	c.Int(int(o.Kind))
	c.Tensors(native.As[native.Tensor](tensors))
	c.Int(int(o.Op))
	c.Int(o.Root)
}

// Collect runs an operation and returns the tensors that it made, or nil.
func (g *Group) Collect(ctx context.Context, o Operation, tensors ...*torch.Tensor) (made []*torch.Tensor, err error) {
	err = g.call(ctx, o.Kind, runOperation,
		func(c *native.Call) { o.put(c, tensors) },
		func(c *native.Call) { made = native.As[torch.Tensor](c.NextTensors()) })
	if len(made) == 0 {
		return nil, err
	}
	return made, err
}

// Run runs an operation that works in place.
func (g *Group) Run(ctx context.Context, o Operation, tensors ...*torch.Tensor) error {
	_, err := g.Collect(ctx, o, tensors...)
	return err
}

// AllReduceFloats reduces a few numbers in place, on the host.
func (g *Group) AllReduceFloats(ctx context.Context, values []float64, op Op) error {
	return g.call(ctx, native.AllReduceFloats, reduceFloats, func(c *native.Call) {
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
