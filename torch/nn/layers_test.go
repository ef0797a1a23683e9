package nn_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

type L = nn.Layer

func TestLinearAndConvolutionsMatchPyTorch(t *testing.T) {
	compareAll(t, []comparison{
		layer("nn.Linear(7, 5)", "r(3, 7)", func() L { return nn.NewLinear(7, 5) }),
		layer("nn.Linear(33, 20, bias=False)", "r(2, 3, 33)", func() L { return nn.NewLinear(33, 20, nn.WithBias(false)) }),
		layer("nn.Linear(7, 5, dtype=f64)", "r(7, dtype=f64)", func() L { return nn.NewLinear(7, 5, nn.WithDType(torch.Float64)) }),
		layer("nn.Linear(7, 5, dtype=bf16)", "r(3, 7, dtype=bf16)", func() L { return nn.NewLinear(7, 5, nn.WithDType(torch.BFloat16)) }),
		layer("nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2)", "r(2, 4, 9)", func() L {
			return nn.NewConv1d(4, 6, 3, nn.WithStride(2), nn.WithPadding(1), nn.WithGroups(2))
		}),
		layer("nn.Conv1d(2, 3, 4, padding='same', padding_mode='circular')", "r(2, 9)", func() L {
			return nn.NewConv1d(2, 3, 4, nn.WithSamePadding(), nn.WithPaddingMode("circular"))
		}),
		layer("nn.Conv2d(3, 4, 3, dtype=f64)", "r(2, 3, 6, 6, dtype=f64)", func() L { return nn.NewConv2d(3, 4, 3, nn.WithDType(torch.Float64)) }),
		layer("nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 0), (1, 2), bias=False)", "r(2, 3, 7, 8)", func() L {
			return nn.NewConv2d(3, 4, []int{3, 2}, nn.WithStride(2, 1), nn.WithPadding(1, 0), nn.WithDilation(1, 2), nn.WithBias(false))
		}),
		layer("nn.Conv2d(3, 4, (2, 3), padding='same')", "r(3, 5, 6)", func() L { return nn.NewConv2d(3, 4, []int{2, 3}, nn.WithSamePadding()) }),
		layer("nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode='reflect')", "r(2, 3, 5, 6)", func() L {
			return nn.NewConv2d(3, 4, 3, nn.WithPadding(1, 2), nn.WithPaddingMode("reflect"))
		}),
		layer("nn.Conv3d(2, 3, 2)", "r(2, 2, 4, 4, 4)", func() L { return nn.NewConv3d(2, 3, 2) }),
		layer("nn.Conv3d(2, 3, (1, 2, 3), dilation=2, padding='same', padding_mode='replicate')", "r(2, 2, 4, 5, 6)", func() L {
			return nn.NewConv3d(2, 3, []int{1, 2, 3}, nn.WithDilation(2), nn.WithSamePadding(), nn.WithPaddingMode("replicate"))
		}),
		layer("nn.ConvTranspose1d(4, 6, 3, groups=2, dilation=3)", "r(2, 4, 5)", func() L {
			return nn.NewConvTranspose1d(4, 6, 3, nn.WithGroups(2), nn.WithDilation(3))
		}),
		layer("nn.ConvTranspose2d(3, 5, 3, 2, 1, (1, 0))", "r(2, 3, 4, 4)", func() L {
			return nn.NewConvTranspose2d(3, 5, 3, nn.WithStride(2), nn.WithPadding(1), nn.WithOutputPadding(1, 0))
		}),
		layer("nn.ConvTranspose3d(2, 3, 2, bias=False)", "r(2, 3, 3, 3)", func() L { return nn.NewConvTranspose3d(2, 3, 2, nn.WithBias(false)) }),
	})
}

func TestNormalisationsMatchPyTorch(t *testing.T) {
	compareAll(t, []comparison{
		layer("nn.BatchNorm1d(4)", "r(6, 4)", func() L { return nn.NewBatchNorm(4) }),
		layer("nn.BatchNorm1d(4, momentum=None)", "r(6, 4, 3)", func() L { return nn.NewBatchNorm(4, nn.WithCumulativeAverage()) }),
		layer("nn.BatchNorm2d(3, 1e-3, 0.3)", "r(2, 3, 4, 4)", func() L { return nn.NewBatchNorm(3, nn.WithEps(1e-3), nn.WithMomentum(0.3)) }),
		layer("nn.BatchNorm2d(3, track_running_stats=False)", "r(2, 3, 4, 4)", func() L { return nn.NewBatchNorm(3, nn.WithTrackRunningStats(false)) }),
		layer("nn.BatchNorm3d(3, affine=False, dtype=f64)", "r(2, 3, 2, 2, 2, dtype=f64)", func() L {
			return nn.NewBatchNorm(3, nn.WithAffine(false), nn.WithDType(torch.Float64))
		}),
		layer("nn.InstanceNorm1d(4)", "r(2, 4, 5)", func() L { return nn.NewInstanceNorm(4) }),
		layer("nn.InstanceNorm2d(3, 1e-3, 0.3, True, True)", "r(2, 3, 4, 4)", func() L {
			return nn.NewInstanceNorm(3, nn.WithEps(1e-3), nn.WithMomentum(0.3), nn.WithAffine(true), nn.WithTrackRunningStats(true))
		}),
		layer("nn.InstanceNorm3d(2, affine=True)", "r(1, 2, 2, 3, 2)", func() L { return nn.NewInstanceNorm(2, nn.WithAffine(true)) }),
		layer("nn.LayerNorm(6)", "r(2, 3, 6)", func() L { return nn.NewLayerNorm(6) }),
		layer("nn.LayerNorm((3, 6), 1e-2, bias=False)", "r(2, 3, 6)", func() L { return nn.NewLayerNorm([]int{3, 6}, nn.WithEps(1e-2), nn.WithBias(false)) }),
		layer("nn.LayerNorm(6, elementwise_affine=False)", "r(2, 6)", func() L { return nn.NewLayerNorm(6, nn.WithAffine(false)) }),
		layer("nn.RMSNorm(6)", "r(2, 3, 6)", func() L { return nn.NewRMSNorm(6) }),
		layer("nn.RMSNorm((3, 6), 1e-2, False)", "r(2, 3, 6)", func() L { return nn.NewRMSNorm([]int{3, 6}, nn.WithEps(1e-2), nn.WithAffine(false)) }),
		layer("nn.GroupNorm(2, 6)", "r(2, 6, 3, 3)", func() L { return nn.NewGroupNorm(2, 6) }),
		layer("nn.GroupNorm(3, 6, 1e-2, False)", "r(2, 6, 3)", func() L { return nn.NewGroupNorm(3, 6, nn.WithEps(1e-2), nn.WithAffine(false)) }),
	})
}

func TestEmbeddingsMatchPyTorch(t *testing.T) {
	const bags = "ints(6, 9), T([0, 2, 2, 7])"
	bag := func(options ...nn.Option) func() *nn.EmbeddingBag {
		return func() *nn.EmbeddingBag { return nn.NewEmbeddingBag(6, 4, options...) }
	}
	withOffsets := func(m *nn.EmbeddingBag, x tensors) tensors { return list(m.Forward(x[0], x[1])) }
	compareAll(t, []comparison{
		layer("nn.Embedding(9, 4)", "ints(9, 3, 5)", func() L { return nn.NewEmbedding(9, 4) }),
		layer("nn.Embedding(4, 5, -1, scale_grad_by_freq=True)", "ints(4, 20)", func() L {
			return nn.NewEmbedding(4, 5, nn.WithPaddingIndex(-1), nn.WithScaleGradByFreq(true))
		}),
		layer("nn.Embedding(4, 5, 0, max_norm=1.0, sparse=True)", "ints(4, 20)", func() L {
			return nn.NewEmbedding(4, 5, nn.WithPaddingIndex(0), nn.WithMaxNorm(1), nn.WithSparse(true))
		}),
		module("nn.EmbeddingBag(6, 4)", bags, "m(*x)", bag(), withOffsets),
		module("nn.EmbeddingBag(6, 4, mode='max', padding_idx=2)", bags, "m(*x)", bag(nn.WithReduction("max"), nn.WithPaddingIndex(2)), withOffsets),
		module("nn.EmbeddingBag(6, 4, 1.0, sparse=True, include_last_offset=True)", "ints(6, 9), T([0, 4, 9])", "m(*x)",
			bag(nn.WithMaxNorm(1), nn.WithSparse(true), nn.WithIncludeLastOffset(true)), withOffsets),
		module("nn.EmbeddingBag(6, 4, mode='sum')", "ints(6, 3, 5).int(), r(3, 5)", "m(x[0], per_sample_weights=x[1])", bag(nn.WithReduction("sum")),
			func(m *nn.EmbeddingBag, x tensors) tensors { return list(m.Forward(x[0], nil, nn.WithWeight(x[1]))) }),
	})
}

func TestPoolingAndDropoutMatchPyTorch(t *testing.T) {
	const d1, d2, d3 = "r(2, 3, 9)", "r(2, 3, 7, 8)", "r(2, 2, 5, 6, 7)"
	compareAll(t, []comparison{
		layer("nn.MaxPool1d(2)", d1, func() L { return nn.NewMaxPool1d(2) }),
		layer("nn.MaxPool2d((3, 2), 2, 1, (1, 2), ceil_mode=True)", d2, func() L {
			return nn.NewMaxPool2d([]int{3, 2}, nn.WithStride(2), nn.WithPadding(1), nn.WithDilation(1, 2), nn.WithCeilMode(true))
		}),
		layer("nn.MaxPool3d(2)", d3, func() L { return nn.NewMaxPool3d(2) }),
		layer("nn.AvgPool1d(3, 2, 1)", d1, func() L { return nn.NewAvgPool1d(3, nn.WithStride(2), nn.WithPadding(1)) }),
		layer("nn.AvgPool2d(3, padding=1, count_include_pad=False)", d2, func() L { return nn.NewAvgPool2d(3, nn.WithPadding(1), nn.WithCountIncludePad(false)) }),
		layer("nn.AvgPool3d(2, ceil_mode=True)", d3, func() L { return nn.NewAvgPool3d(2, nn.WithCeilMode(true)) }),
		layer("nn.AdaptiveMaxPool1d(4)", d1, func() L { return nn.NewAdaptiveMaxPool1d(4) }),
		layer("nn.AdaptiveMaxPool2d((2, 3))", d2, func() L { return nn.NewAdaptiveMaxPool2d([]int{2, 3}) }),
		layer("nn.AdaptiveMaxPool3d(2)", d3, func() L { return nn.NewAdaptiveMaxPool3d(2) }),
		layer("nn.AdaptiveAvgPool1d(4)", d1, func() L { return nn.NewAdaptiveAvgPool1d(4) }),
		layer("nn.AdaptiveAvgPool2d(1)", d2, func() L { return nn.NewAdaptiveAvgPool2d(1) }),
		layer("nn.AdaptiveAvgPool3d((2, 3, 4))", d3, func() L { return nn.NewAdaptiveAvgPool3d([]int{2, 3, 4}) }),
		function("F.max_pool2d(x[0], 2)", d2, func(x tensors) *torch.Tensor { return nn.MaxPool(x[0], 2) }),
		function("F.avg_pool1d(x[0], 3, 1)", d1, func(x tensors) *torch.Tensor { return nn.AvgPool(x[0], 3, nn.WithStride(1)) }),
		layer("nn.Dropout(0.3)", d2, func() L { return nn.NewDropout(0.3) }),
		layer("nn.Dropout(0)", d1, func() L { return nn.NewDropout(0) }),
		layer("nn.Dropout1d(0.5)", d1, func() L { return nn.NewChannelDropout(0.5) }),
		layer("nn.Dropout2d(0.5)", d2, func() L { return nn.NewChannelDropout(0.5) }),
		function("F.dropout(x[0], 0.2)", d2, func(x tensors) *torch.Tensor { return nn.Drop(x[0], 0.2, true) }),
	})
}

func TestActivationsMatchPyTorch(t *testing.T) {
	const input = "(5 * r(3, 4, 6)).detach().requires_grad_()"
	comparisons := []comparison{
		layer("nn.PReLU()", input, func() L { return nn.NewPReLU(1) }),
		layer("nn.PReLU(4, 0.1)", input, func() L { return nn.NewPReLU(4, nn.WithNegativeSlope(0.1)) }),
	}
	for python, f := range map[string]nn.Func{
		"Identity()": nn.NewIdentity(), "Flatten()": nn.NewFlatten(), "ReLU()": nn.NewReLU(), "ReLU6()": nn.NewReLU6(),
		"LeakyReLU()": nn.NewLeakyReLU(), "LeakyReLU(0.2)": nn.NewLeakyReLU(nn.WithNegativeSlope(0.2)),
		"Flatten(0, 1)": nn.NewFlatten(nn.WithDims(0, 1)), "ELU(0.3)": nn.NewELU(nn.WithAlpha(0.3)),
		"Softplus(2, 1)": nn.NewSoftplus(nn.WithBeta(2), nn.WithThreshold(1)),
		"ELU()":          nn.NewELU(), "SELU()": nn.NewSELU(), "GELU()": nn.NewGELU(), "GELU('tanh')": nn.NewGELU(nn.WithApproximate("tanh")),
		"SiLU()": nn.NewSiLU(), "Mish()": nn.NewMish(), "Softplus()": nn.NewSoftplus(), "Sigmoid()": nn.NewSigmoid(), "Tanh()": nn.NewTanh(),
		"Hardsigmoid()": nn.NewHardsigmoid(), "Hardswish()": nn.NewHardswish(),
		"GLU(1)": nn.NewGLU(1), "Softmax(1)": nn.NewSoftmax(1), "LogSoftmax(-1)": nn.NewLogSoftmax(-1),
	} {
		comparisons = append(comparisons, layer("nn."+python, input, func() L { return f }))
	}
	compareAll(t, comparisons)
}

func TestSequentialMatchesPyTorch(t *testing.T) {
	compareAll(t, []comparison{
		layer("nn.Sequential()", "r(2, 3)", func() L { return nn.NewSequential() }),
		layer(`nn.Sequential(nn.Identity(), nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU()), nn.MaxPool2d(2),
			nn.Flatten(), nn.Dropout(), nn.Linear(8, 3))`, "r(4, 1, 6, 6)", func() L {
			block := nn.NewSequential(nn.NewConv2d(1, 2, 3), nn.NewBatchNorm(2), nn.NewReLU())
			return nn.NewSequential(nn.NewIdentity(), block, nn.NewMaxPool2d(2), nn.NewFlatten(), nn.NewDropout(0.5), nn.NewLinear(8, 3))
		}),
		layer("nn.Sequential(shared := nn.Linear(3, 3), nn.Tanh(), shared)", "r(2, 3)", func() L {
			shared := nn.NewLinear(3, 3)
			return nn.NewSequential(shared, nn.NewTanh(), shared)
		}),
	})
}

func TestInstanceNormCountsARecomputedBatchOnceAndRefusesOneValue(t *testing.T) {
	plain, x := nn.NewInstanceNorm(3, nn.WithTrackRunningStats(true), nn.WithAffine(true)), torch.Randn([]int{2, 3, 5})
	recomputed := nn.Clone(plain)
	nn.Recompute(recomputed, "")
	for _, layer := range []*nn.InstanceNorm{plain, recomputed} {
		layer.Forward(x).Exp().Sum().Backward()
	}
	oracle.EqualDicts(t, nn.StateDict(plain), nn.StateDict(recomputed))
	assert.ErrorContains(t, torch.Try(func() { plain.Forward(x.Narrow(2, 0, 1)) }), "no variance")
}

func TestAConvolutionTellsItsSettings(t *testing.T) {
	normed := nn.NewConv1d(4, 6, 7, nn.WithDilation(3), nn.WithPadding(9), nn.WithPaddingMode("reflect"))
	nn.WeightNorm(&normed.Weight, 0)
	for source, conv := range map[string]*nn.Conv{
		`nn.Conv1d(4, 6, 7, dilation=3, padding=9, padding_mode="reflect")`:     normed,
		`nn.Conv2d(4, 6, (3, 2), padding="same", padding_mode="circular")`:      nn.NewConv2d(4, 6, []int{3, 2}, nn.WithSamePadding(), nn.WithPaddingMode("circular")),
		`nn.Conv2d(4, 6, 3, stride=(2, 1), groups=2)`:                           nn.NewConv2d(4, 6, 3, nn.WithStride(2, 1), nn.WithGroups(2)),
		`nn.ConvTranspose1d(4, 6, 8, 4, padding=2, output_padding=1, groups=2)`: nn.NewConvTranspose1d(4, 6, 8, nn.WithStride(4), nn.WithPadding(2), nn.WithOutputPadding(1), nn.WithGroups(2)),
	} {
		var want nn.ConvSettings
		oracle.Run(t, "c = "+source, nil).Decode(`dict(In=c.in_channels, Out=c.out_channels, Groups=c.groups, Kernel=c.kernel_size, Stride=c.stride,
			Padding=[0] * len(c.stride) if c.padding == "same" else c.padding, Dilation=c.dilation, SamePadding=c.padding == "same",
			PaddingMode=c.padding_mode, Transposed=c.transposed, OutputPadding=c.output_padding if c.transposed else None)`, &want)
		conv.Settings().Stride[0] = 99 // which changes only the copy
		assert.Equal(t, want, conv.Settings(), source)
	}
}
