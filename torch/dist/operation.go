package dist

import (
	"context"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Op says how a reduction combines the ranks' elements.
type Op int

// The reductions. Average needs floating-point or complex tensors, and complex ones allow only it
// and Sum. On booleans, Sum and Max are "or", and Product and Min are "and".
const (
	Sum Op = iota
	Average
	Min
	Max
	Product
)

// String returns the name in lower case.
func (op Op) String() string {
	if op < Sum || op > Product {
		return fmt.Sprintf("Op(%d)", int(op))
	}
	return [...]string{"sum", "average", "min", "max", "product"}[op]
}

// kind is numbered as in csrc/src/dist_call.h.
type kind int

const (
	barrier kind = iota
	allReduce
	reduce
	broadcast
	allGather
	allGatherInto
	gather
	scatter
	reduceScatter
	allToAll
	send
	recv
	broadcastValue
	allGatherValues
	allReduceFloats
)

func (k kind) String() string {
	return [...]string{
		"Barrier", "AllReduce", "Reduce", "Broadcast", "AllGather", "AllGatherInto", "Gather", "Scatter",
		"ReduceScatter", "AllToAll", "Send", "Recv", "BroadcastValue", "AllGatherValues", "AllReduceFloats",
	}[k]
}

var (
	runOperation   = native.NewFunc("dist.run")
	startOperation = native.NewFunc("dist.start")
)

// operation is a call on tensors, as Request in csrc/src/dist_request.h takes it.
type operation struct {
	kind kind
	op   Op
	root int
}

// call makes one native call on the group, and passes it to read. It does not allocate.
func (g *Group) call(ctx context.Context, kind kind, f *native.Func, args, read func(*native.Call)) error {
	return g.guard(ctx, kind.String(), func() error {
		err := torch.Try(func() {
			c := f.Begin()
			c.Value(g.m.object.Load())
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

func (o operation) put(c *native.Call, tensors []*torch.Tensor) {
	c.Int(int(o.kind))
	c.Tensors(native.As[native.Tensor](tensors))
	c.Int(int(o.op))
	c.Int(o.root)
}

// collect runs an operation and returns the tensors that it made, or nil.
func (g *Group) collect(ctx context.Context, o operation, tensors ...*torch.Tensor) (made []*torch.Tensor, err error) {
	err = g.call(ctx, o.kind, runOperation,
		func(c *native.Call) { o.put(c, tensors) },
		func(c *native.Call) { made = native.As[torch.Tensor](c.NextTensors()) })
	if len(made) == 0 {
		return nil, err
	}
	return made, err
}

// run runs an operation that works in place.
func (g *Group) run(ctx context.Context, o operation, tensors ...*torch.Tensor) error {
	_, err := g.collect(ctx, o, tensors...)
	return err
}
