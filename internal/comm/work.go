package comm

import (
	"context"
	"fmt"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	startOperation = native.NewFunc("dist.start")
	workDone       = native.NewFunc("work.done")
	workWait       = native.NewFunc("work.wait")
)

// Work is an operation that has been started, and what a dist.Work is defined as.
type Work struct {
	group  *Group
	kind   Kind
	makes  bool // whether this rank gets new tensors
	object *native.Object
	err    error // from starting

	once   sync.Once
	result []*torch.Tensor
}

// Start begins an operation.
func (g *Group) Start(ctx context.Context, o Operation, tensors ...*torch.Tensor) *Work {
	w := &Work{group: g, kind: o.Kind}
	w.makes = o.Kind == native.AllGather || o.Kind == native.AllToAll || o.Kind == native.Gather && o.Root == g.Rank()
	w.err = g.call(ctx, o.Kind, startOperation,
		func(c *native.Call) { o.put(c, tensors) },
		func(c *native.Call) { w.object = c.Next().(*native.Object) })
	return w
}

// Done reports whether Wait would return at once.
func (w *Work) Done() bool {
	v, err := workDone.Try(w.object)
	return err != nil || v.Bool(0) // it never started, or has been waited for
}

// Wait waits for the operation, and returns the tensors that it made. Further calls return the same.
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
