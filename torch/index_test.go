package torch_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestIndexingMatchesPyTorch(t *testing.T) {
	x, rows := leaf(3, 4, 5), torch.FromSlice([]int{2, 0})
	py := oracle.Run(t, "", oracle.Vars{"x": x, "rows": rows})
	for python, indices := range map[string][]any{
		"()":                            {},
		"1":                             {1},
		"-1, 2, -3":                     {int8(-1), uint(2), int64(-3)},
		"1:":                            {torch.Slice(1, torch.End)},
		":, :-1, ::2":                   {torch.All, torch.Slice(0, -1), torch.Slice(0, torch.End).Step(2)},
		"-99:99, 3:1":                   {torch.Slice(-99, 99), torch.Slice(3, 1)},
		"::3":                           {torch.Slice(math.MinInt, torch.End).Step(3)},
		"..., 0":                        {torch.Ellipsis, 0},
		"None, 0, ..., None":            {torch.NewAxis, 0, torch.Ellipsis, torch.NewAxis},
		"x > 0":                         {x.GtScalar(0)},
		"..., x[0, 0] > 0":              {torch.Ellipsis, x.Index(0, 0).GtScalar(0)},
		"rows, :, rows":                 {rows, torch.All, rows},
		"rows[0]":                       {rows.Index(0)},
		"[0, -1], 1:3":                  {[]int{0, -1}, torch.Slice(1, 3)},
		"[[0], [2]], [1, 3]":            {[][]int32{{0}, {2}}, [2]uint8{1, 3}},
		":, [True, False, False, True]": {torch.All, []bool{true, false, false, true}},
		"[]":                            {[]int{}},
		"True, 1":                       {true, 1},
		"False":                         {false},
	} {
		py.Run("y = x["+python+"]\ngrad, = torch.autograd.grad(y.exp().sum(), x)\n"+
			"a = x.detach().clone(); a["+python+"] = 7\nb = x.detach().clone(); b["+python+"] = y * 2", nil)
		y := x.Index(indices...)
		oracle.Equal(t, py.Tensor("y"), y, python)
		oracle.Equal(t, py.Tensor("grad"), torch.Grad(tensors{y.Exp().Sum()}, tensors{x})[0], python)
		oracle.Equal(t, py.Tensor("a"), x.Detach().Clone().SetIndex(7, indices...), python)
		oracle.Equal(t, py.Tensor("b"), x.Detach().Clone().SetIndex(y.MulScalar(2), indices...), python)
	}
}

func TestBasicIndicesGiveAView(t *testing.T) {
	x := torch.Zeros([]int{2, 2})
	x.Index(torch.All, 1).FillScalarInPlace(1)
	assert.Equal(t, []int{0, 1, 0, 1}, torch.ToSlice[int](x))
}

func TestBadIndicesAreErrors(t *testing.T) {
	x := torch.Zeros([]int{2, 3})
	for want, indices := range map[string][]any{
		"index 2 is out of bounds":           {2},
		"index 9223372036854775807 is out":   {uint64(math.MaxUint64)},
		"index 3 is out of bounds":           {0, []int{3}},
		"too many indices":                   {0, 0, 0},
		"step must be greater than zero":     {torch.Slice(0, 2).Step(-1)},
		"only one Ellipsis":                  {torch.Ellipsis, torch.Ellipsis},
		"index 1 is float64":                 {0, 1.5},
		"index 0 is <nil>":                   {nil},
		"is a nil tensor":                    {(*torch.Tensor)(nil)},
		"equally long":                       {[][]int{{0}, {0, 1}}},
		"must be integers or bools":          {[]float32{0}},
		"tensors used as indices must be":    {x.Clone()},
		"IndexMark(9)":                       {torch.IndexMark(9)},
		"The shape of the mask [1] at index": {[]bool{true}},
	} {
		assert.ErrorContains(t, torch.Try(func() { x.Index(indices...) }), want)
		assert.ErrorContains(t, torch.Try(func() { x.SetIndex(1, indices...) }), want)
	}
	assert.ErrorContains(t, torch.Try(func() { x.SetIndex("1", 0) }), "expected a number")
	assert.ErrorContains(t, torch.Try(func() { x.SetIndex(torch.Ones([]int{2}), 0) }), "size")
}
