package torch_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestPrintingMatchesPyTorch(t *testing.T) {
	py := oracle.Run(t, "torch.manual_seed(0)\nfrom torch import *\nfrom math import inf, nan", nil)
	check := func(python string, got string) {
		var want string
		py.Decode("repr("+python+")", &want)
		assert.Equal(t, want, got, python)
	}
	for _, python := range []string{
		"tensor(3.5)", "tensor(-2)", "tensor([True, False])", "zeros(3)", "tensor([1., -20, 0])", "tensor([1., 1e4])",
		"tensor([1e-5, 0, 1])", "tensor([nan, inf, -inf, 1.5])", "tensor([nan, -0., 2])", "tensor([1e9, 2e9])",
		"randn(30)", "randn(2, 3, 12).double()", "randn(2, 2, 2, 2).bfloat16()", "rand(3).to(float8_e4m3fn)",
		"arange(1001)", "randn(100, 50)", "randn(7, 2, 200).half()", "arange(40, dtype=uint8).view(2, 20)",
		"tensor([2**63 + 1], dtype=uint64)", "randn(9, dtype=complex64)", "tensor(1 - 2j, dtype=complex128)",
		"empty(0)", "empty(0, 3, dtype=int64)", "empty(0, dtype=bool)", "randn(8).double()",
	} {
		py.Run("x = "+python, nil)
		check("x", py.Tensor("x").String())
	}
	x := leaf(40, 50)
	py.Run("", oracle.Vars{"x": x})
	check("x", fmt.Sprint(x))
	check("(x * 2).T", x.MulScalar(2).Permute(1, 0).String())
	check("empty(2, dtype=int64, device='meta')", torch.Empty([]int{2}, torch.Int64, torch.Meta).String())
	py.Run("set_printoptions(precision=2, threshold=9999)", nil)
	defer py.Run("set_printoptions(profile='default')", nil)
	check("x", fmt.Sprintf("%+.2v", x))
}

func TestPrintingNeverFails(t *testing.T) {
	freed, one := torch.Ones([]int{1}), torch.Ones(nil)
	freed.Free()
	for want, x := range map[string]*torch.Tensor{
		"<nil>":                               nil,
		"tensor(<freed>)":                     freed,
		"tensor([1., 1., 1.,  ..., 1., 1., 1": one.Expand(1 << 60),
		"size=(2, 2, 2, ":                     one.Expand(slices.Repeat([]int{2}, 40)...),
		"layout=torch.sparse_coo":             torch.Call("to_sparse", torch.Eye(2))[0].(*torch.Tensor),
		"1.5000, dtype=torch.qint8":           torch.Call("quantize_per_tensor", one.MulScalar(1.5), 0.5, 0, torch.QInt8)[0].(*torch.Tensor),
		"grad_fn=<Function>":                  productAndExp.Apply(leaf(1), nil, one)[0],
	} {
		assert.Contains(t, fmt.Sprint(x), want)
	}
}
