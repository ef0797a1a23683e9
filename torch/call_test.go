package torch_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

func TestEveryKindOfArgumentMatchesPyTorch(t *testing.T) {
	x, n := torch.Randn([]int{2, 3, 4, 4}), torch.Arange(4)
	py := oracle.Run(t, "", oracle.Vars{"x": x, "n": n})
	_, positions := x.TopK(2, torch.Dim(1))
	edges, _ := aten.Histogramdd(x.View(-1, 2), []int{2, 3}, torch.Arg("range", []float64{-1, 1, -2, 2}))
	for python, got := range map[string]*torch.Tensor{
		"x + n":                                x.Add(n),
		"x.add(n, alpha=0.5)":                  x.Add(n, torch.Arg("alpha", 0.5)),
		"n + 1":                                n.AddScalar(uint8(1)),
		"n + 1.0":                              n.AddScalar(float32(1)),
		"n * True":                             n.MulScalar(true),
		"n * 2j":                               n.MulScalar(2i),
		"n.half() * 0.1":                       torch.Call("mul.Tensor", n.To(torch.Float16), 0.1)[0].(*torch.Tensor),
		"n.bfloat16().mul_(0.1)":               n.To(torch.BFloat16).MulScalarInPlace(0.1),
		"x.clamp(max=0)":                       x.Clamp(nil, 0),
		"torch.cat([x, x], -1)":                torch.Cat(tensors{x, x}, -1),
		"x[:, :, n]":                           aten.Index(x, tensors{nil, nil, n}),
		"x.sum((0, 2), keepdim=True)":          x.Sum(torch.Dim(0, 2), torch.KeepDim()),
		"x.sum(dtype=torch.float64)":           x.Sum(torch.Float64),
		"x.flip(0, 1)":                         torch.Call("flip", x, []uint8{0, 1})[0].(*torch.Tensor),
		"F.conv2d(x, x, stride=2, padding=1)":  aten.Conv2d(x, x, torch.Arg("stride", 2), torch.Arg("padding", []int{1, 1})),
		"F.gelu(x, approximate='tanh')":        x.GELU(torch.Arg("approximate", "tanh")),
		"torch.einsum('abcd,abed->ace', x, x)": torch.Einsum("abcd,abed->ace", tensors{x, x}),
		"F.interpolate(x, scale_factor=1.5)":   aten.UpsampleNearest2dVec(x, nil, []float64{1.5, 1.5}),
		"x.view(torch.int32)":                  x.ViewDType(torch.Int32),
		"x.topk(2, 1)[1]":                      positions,
		"x.chunk(3, 1)[2]":                     x.Chunk(3, 1)[2],
		"x.flatten()":                          aten.SetSourceStorageInPlace(torch.Empty(nil), x),

		"torch.histogramdd(x.view(-1, 2), [2, 3], range=[-1., 1, -2, 2])[0]": edges,
		"torch._foreach_add([x, n], [0.5, 2])[1]":                            torch.Call("_foreach_add.ScalarList", tensors{x, n}, []any{0.5, 2})[0].([]any)[1].(*torch.Tensor),
		"torch.rand(3, generator=torch.Generator().manual_seed(2**63 + 5))":  torch.Rand([]int{3}, torch.NewGenerator(torch.CPU, 1<<63+5)),
	} {
		oracle.Equal(t, py.Tensor(python), got, python)
	}
	grads := torch.Call("native_layer_norm_backward", x, x, []int{4}, x.Index(torch.Ellipsis, 0), x.Index(torch.Ellipsis, 1), nil, nil, []bool{true, false, false})
	oracle.Equal(t, py.Tensor("torch.ops.aten.native_layer_norm_backward(x, x, [4], x[..., 0], x[..., 1], None, None, [True, False, False])[0]"), grads[0].(*torch.Tensor))
	assert.Equal(t, []any{nil, nil}, grads[1:])
	assert.Same(t, x, x.AddInPlace(n))
}

func TestEveryKindOfResultMatchesPyTorch(t *testing.T) {
	x := torch.Randn([]int{2, 3, 4, 5, 6})
	q := aten.QuantizePerTensor(x, 0.25, 3, torch.QUint8)
	py := oracle.Run(t, "q = torch.quantize_per_tensor(x, 0.25, 3, torch.quint8)", oracle.Vars{"x": x})
	last := x.Index(0).Contiguous(torch.ChannelsLast)
	for python, got := range map[string]any{
		"x.equal(x)":                       x.Equal(x.Clone()),
		"q.q_zero_point()":                 aten.QZeroPoint(q),
		"q.q_scale()":                      aten.QScale(q),
		"x.argmax().item()":                aten.Item(x.ArgMax()),
		"x.max().item()":                   aten.Item(x.Max()),
		"x.any().item()":                   aten.Item(x.Any()),
		"torch.result_type(x, 1j)":         aten.ResultTypeScalar(x, 1i),
		"(x.dim(), x.numel(), x.size(-1))": []int{x.Dim(), x.Numel(), x.Size(-1)},
		"x.shape":                          x.Shape(),

		"x[0].contiguous(memory_format=torch.channels_last).stride()":                                            last.Strides(),
		"x.contiguous(memory_format=torch.channels_last_3d).stride()":                                            x.Contiguous(torch.ChannelsLast3D).Strides(),
		"x[0].contiguous(memory_format=torch.channels_last).clone(memory_format=torch.preserve_format).stride()": last.Clone(torch.PreserveFormat).Strides(),
		"x[0].stride()": last.Clone(torch.ContiguousFormat).Strides(),
	} {
		var want any
		py.Decode(python, &want)
		assert.Equal(t, fmt.Sprint(want), fmt.Sprint(got), python)
	}
}

func TestConstantsHaveLibtorchsCodes(t *testing.T) {
	py := oracle.Run(t, `
		def code(value):  # TorchScript passes these as integers
			return torch.jit.CompilationUnit("def f(x: int): return x\n").f(value)`, nil)
	code := func(name string) (value int) {
		py.Decode("code(torch."+name+")", &value)
		return value
	}
	for dtype := range torch.DType(math.MaxUint8) {
		if dtype.Size() > 0 {
			assert.Equal(t, code(dtype.String())+1, int(dtype), dtype)
			parsed, err := torch.ParseDType(dtype.String())
			assert.Equal(t, []any{dtype, nil}, []any{parsed, err})
		}
	}
	for name, layout := range map[string]torch.Layout{
		"strided": torch.Strided, "sparse_coo": torch.SparseCOO, "sparse_csr": torch.SparseCSR,
		"sparse_csc": torch.SparseCSC, "sparse_bsr": torch.SparseBSR, "sparse_bsc": torch.SparseBSC,
	} {
		assert.Equal(t, code(name), int(layout), name)
	}
	for name, device := range map[string]torch.Device{"cpu": torch.CPU, "meta": torch.Meta, "mps:0": torch.MPS, "cuda:127": torch.CUDA(127)} {
		parsed, err := torch.ParseDevice(name)
		assert.Equal(t, []any{name, device, nil}, []any{device.String(), parsed, err})
		// libtorch prints the device that it expected, also one that it cannot use.
		err = torch.Try(func() {
			torch.Call("_assert_tensor_metadata", one(), torch.Arg("device", device))
		})
		if device == torch.CPU {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, "Expected: "+name)
		}
	}
	for _, name := range []string{"", "gpu", "cuda:-1", "cuda:128"} {
		_, err := torch.ParseDevice(name)
		assert.ErrorContains(t, err, "is not a device")
	}
}

func TestMistakesAreErrorsThatNameTheirCause(t *testing.T) {
	x, freed := torch.Ones([]int{2, 3}), one()
	freed.Free()
	lacking := native.NewWrapper("aten::from_a_later_version", "self") // naming it costs nothing
	for want, f := range map[string]func(){
		"mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)":     func() { x.Mm(x) },
		"aten::view: shape '[4]' is invalid for input of size 6":      func() { x.View(4) },
		"aten::from_a_later_version: the loaded libtorch has no such": func() { lacking.Call(x) },
		`argument "other": expected a tensor but got nil`:             func() { x.Add(nil) },

		"use of a freed tensor":              func() { torch.Cat(tensors{x, freed}, 0) },
		"zero value or a copied struct":      func() { new(torch.Tensor).Neg() },
		"aten::add.Tensor":                   func() { torch.Call("add.Tensr", x, x) },
		`no argument is called "axis"`:       func() { x.Sum(torch.Arg("axis", 0)) },
		`no argument is called "dtype"`:      func() { x.Neg(torch.Float64) },
		`"dim" is given twice`:               func() { x.Sum(torch.Dim(0), torch.Dim(1)) },
		`"mat2" is missing`:                  func() { torch.Call("mm", x) },
		"too many arguments":                 func() { torch.Call("neg", x, x) },
		"expected a bool but got an integer": func() { x.Sum(torch.Arg("keepdim", 1)) },
		"expected a number but got a string": func() { x.AddScalar("1") },
		"chan int cannot be passed":          func() { torch.Call("neg", make(chan int)) },
		"18446744073709551615 is too large":  func() { x.AddScalar(uint64(math.MaxUint64)) },
		"DType(0) is not a dtype":            func() { x.To(torch.DType(0)) },
		"Device(65535) is not a device":      func() { x.To(torch.Device(65535)) },
		"99 is not a layout":                 func() { torch.Ones(nil, torch.Layout(99)) },
		"3 values do not fill shape [2 2]":   func() { torch.FromSlice([]int{1, 2, 3}, 2, 2) },
		"negative dimension":                 func() { torch.FromSlice([]int{1}, -1, -1) },
		"has shape [2 3], not one element":   func() { x.Item() },
		"make it dense first":                func() { torch.ToSlice[int](aten.ToSparse(x)) },
		"Cannot copy out of meta tensor":     func() { torch.ToSlice[int](x.To(torch.Meta)) },
		"expected an object but got nil":     func() { new(torch.Generator).Seed(1) },
	} {
		assert.ErrorContains(t, torch.Try(f), want)
	}
}

func TestTryCatchesOnlyErrorsWhichCarryTheirStack(t *testing.T) {
	assert.PanicsWithValue(t, "other", func() { _ = torch.Try(func() { panic("other") }) })
	var failure *torch.Error
	require.ErrorAs(t, torch.Try(func() { one().Size(3) }), &failure)
	assert.NotContains(t, fmt.Sprint(failure), t.Name())
	assert.Contains(t, fmt.Sprintf("%+v", failure), t.Name())
}
