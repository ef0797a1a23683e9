package parallel

import (
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

var (
	enterSplit = native.NewFunc("parallel.enter")
	leaveSplit = native.NewFunc("parallel.leave")
)

// border is where activations go from being whole to being split, or back.
type border struct {
	path    string
	group   *dist.Group `nn:"-"`
	streams *streams    `nn:"-"`
}

func (b border) object() *native.Object { return (*comm.Group)(b.group).Object() }

type column struct {
	border `nn:"-"`
}

func (column) String() string { return "a split by columns" }

func (c column) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	y := next((*torch.Tensor)(enterSplit.Call(c.object(), c.path, x).Tensor(0)))
	c.streams.part()
	return y
}

// row exports its layer so that nn.Clone points a copy at the copied layer.
type row struct {
	Layer  *nn.Linear
	border `nn:"-"`
}

func (row) String() string { return "a split by rows" }

// Wrap adds the bias once, after the sum. Every rank has it, and gets its whole gradient.
func (r row) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	bias := r.Layer.Bias
	r.Layer.Bias = nil
	defer func() { r.Layer.Bias = bias }()
	part := next(x)
	r.streams.rejoin() // only now, since an adapter's dropout inside the layer draws for a split input
	sum := (*torch.Tensor)(leaveSplit.Call(r.object(), r.path, part).Tensor(0))
	if bias == nil {
		return sum
	}
	return sum.Add(bias.To(sum.DType()))
}
