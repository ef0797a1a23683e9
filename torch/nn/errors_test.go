package nn_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func r(shape ...int) *torch.Tensor { return torch.Randn(shape) }

func ints(values ...int) *torch.Tensor { return torch.FromSlice(values) }

type refusal struct {
	want string
	call func()
}

func assertRefusals(t *testing.T, refusals []refusal) {
	t.Helper()
	for _, c := range refusals {
		assert.ErrorContains(t, torch.Try(c.call), c.want, c.want)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	assertRefusals(t, []refusal{
		{"NewLinear: does not take WithStride; it takes WithBias, WithDType, WithDevice", func() { nn.NewLinear(2, 2, nn.WithStride(1)) }},
		{"NewLinear: the number of features must be at least 1, not -2", func() { nn.NewLinear(-2, 2) }},
		{"WithDType must be floating-point or complex, not int64", func() { nn.NewLinear(2, 2, nn.WithDType(torch.Int64)) }},
		{"the kernel needs one size, or one for each of 2 dimensions, not [1 2 3]", func() { nn.NewConv2d(2, 2, []int{1, 2, 3}) }},
		{"WithStride must be at least 1, not 0", func() { nn.NewConv1d(2, 2, 3, nn.WithStride(0)) }},
		{"WithPadding needs one size", func() { nn.NewConv1d(2, 2, 3, nn.WithPadding()) }},
		{"WithGroups must be at least 1", func() { nn.NewConv1d(2, 2, 3, nn.WithGroups(0)) }},
		{"2 groups do not divide both 4 and 3 channels", func() { nn.NewConv1d(4, 3, 3, nn.WithGroups(2)) }},
		{"WithSamePadding needs a stride of 1", func() { nn.NewConv1d(2, 2, 3, nn.WithSamePadding(), nn.WithStride(2)) }},
		{`"circular"], not "wrap"`, func() { nn.NewConv1d(2, 2, 3, nn.WithPaddingMode("wrap")) }},
		{"does not take WithSamePadding", func() { nn.NewConvTranspose1d(2, 2, 3, nn.WithSamePadding()) }},
		{"does not take WithDilation", func() { nn.NewAvgPool2d(2, nn.WithDilation(2)) }},
		{"must fit in 32 bits", func() { nn.NewMaxPool1d(2, nn.WithDilation(1<<62)) }},
		{"the output must be at least 1", func() { nn.NewAdaptiveAvgPool2d(0) }},
		{"WithEps must be above 0", func() { nn.NewBatchNorm(2, nn.WithEps(0)) }},
		{"WithMomentum must be from 0 to 1, not NaN", func() { nn.NewBatchNorm(2, nn.WithMomentum(math.NaN())) }},
		{"the number of dimensions must be at least 1", func() { nn.NewLayerNorm([]int{}) }},
		{"4 groups do not divide 6 channels", func() { nn.NewGroupNorm(4, 6) }},
		{"WithPaddingIndex(5) is not one of 5 rows", func() { nn.NewEmbedding(5, 2, nn.WithPaddingIndex(5)) }},
		{"works with neither WithSparse", func() { nn.NewEmbeddingBag(5, 2, nn.WithReduction("max"), nn.WithSparse(true)) }},
		{"the probability must be from 0 to 1, not 1.5", func() { nn.NewDropout(1.5) }},
		{"3 heads do not divide 8 features", func() { nn.NewMultiheadAttention(8, 3) }},
		{"NewTransformerDecoderLayer: the number of features or heads must be at least 1", func() { nn.NewTransformerDecoderLayer(8, 0) }},
		{"WithActivation is nil", func() { nn.NewTransformerEncoderLayer(8, 2, nn.WithActivation(nil)) }},
		{"the number of layers must be at least 1", func() { nn.NewTransformerEncoder(nn.NewTransformerEncoderLayer(2, 1), 0, nil) }},
		{"the model is a nil", func() { nn.NewTransformerDecoder(nil, 1, nil) }},
		{"WithProjection must be from 0 to 3, not 4", func() { nn.NewLSTM(2, 4, nn.WithProjection(4)) }},
		{"does not take WithProjection", func() { nn.NewGRU(2, 4, nn.WithProjection(2)) }},
		{`WithReduction must be one of ["none" "mean" "sum"], not "max"`, func() { nn.MSE(r(2), r(2), nn.WithReduction("max")) }},
		{"WithLabelSmoothing must be from 0 to 1", func() { nn.CrossEntropy(r(1, 2), ints(0), nn.WithLabelSmoothing(-0.1)) }},
		{"needs a weight of at least two dimensions, not shape [3]", func() { nn.InitXavierUniform(r(3)) }},
		{"low < high", func() { nn.InitTruncatedNormal(r(3), 0, 1, 2, -2) }},
		{"too little of a normal distribution", func() { nn.InitTruncatedNormal(r(3), 0, 1, 50, 1e9) }},
		{`not "swish"`, func() { nn.Gain("swish") }},
		{"must be floating-point or complex, not int32", func() { nn.To(dense(), torch.Int32) }},
		{"takes a torch.Device, DType or MemoryFormat", func() { nn.To(dense(), torch.SparseCOO) }},
		{`"weight": `, func() { nn.To(dense(), torch.CUDA(127)) }},
	})
}

// Many of these would make libtorch read or write out of bounds.
func TestBadInputsAreRefused(t *testing.T) {
	mha, lstm, gru := nn.NewMultiheadAttention(4, 2), nn.NewLSTM(3, 4), nn.NewGRU(3, 4)
	x, steps := r(5, 3, 4), r(5, 2, 3)
	refusals := []refusal{
		{"cannot be multiplied (2x3 and 2x2)", func() { dense().Forward(r(2, 3)) }},
		{`argument "input"`, func() { dense().Forward(nil) }},
		{"to have 2 channels", func() { nn.NewConv2d(2, 2, 1).Forward(r(1, 3, 4, 4)) }},
		{"the input must be [batch, 3, ...], not [2 4]", func() { nn.NewBatchNorm(3).Forward(r(2, 4)) }},
		{"has one value a channel", func() { nn.NewBatchNorm(3).Forward(r(1, 3)) }},
		{"GroupNorm: the input must be [batch, 4, ...], not [4]", func() { nn.NewGroupNorm(2, 4).Forward(r(4)) }},
		{"one to three more dimensions, not [4 4]", func() { nn.MaxPool(r(4, 4), 2) }},
		{"smaller than the dilation", func() { nn.MaxPool(r(1, 1, 4, 4), 2, nn.WithDilation(5), nn.WithPadding(1)) }},
		{"from 0 to 1, not NaN", func() { nn.Drop(x, math.NaN(), true) }},
		{"index out of range", func() { nn.NewEmbedding(3, 2).Forward(ints(3)) }},
		{"out of range", func() { nn.NewEmbedding(3, 2, nn.WithMaxNorm(1)).Forward(ints(1 << 40)) }},
		{"the last offset is 1, but there are 2 indices", func() {
			nn.NewEmbeddingBag(3, 2, nn.WithIncludeLastOffset(true)).Forward(ints(0, 1), ints(0, 1))
		}},
		{"layer 1 is nil", func() { nn.NewSequential(nn.NewReLU(), nil).Forward(x) }},
		{"the function is nil", func() { nn.Func(nil).Forward(x) }},

		{"the input has shape [3 1] but the target [3]", func() { nn.MSE(r(3, 1), r(3)) }},
		{"Target 2 is out of bounds. A label must be from 0", func() { nn.CrossEntropy(r(1, 2), ints(2)) }},
		{"target 1000000 is not one of 3 classes", func() { nn.CTC(steps, ints(1, 1_000_000), []int{5, 5}, []int{1, 1}) }},
		{"input_lengths", func() { nn.CTC(steps, ints(1, 1), []int{50, 5}, []int{1, 1}) }},
		{"size", func() { nn.CTC(steps, ints(1, 1), []int{5, 5}, []int{1, 9}) }},

		{"equally long", func() { nn.Attention(r(1, 1, 4, 8), r(1, 1, 900, 8), r(1, 1, 2, 8)) }},
		{"the same heads", func() { nn.Attention(r(1, 4, 2, 8), r(1, 4, 2, 8), r(1, 1, 2, 8), nn.WithGroupedQuery(true)) }},
		{"not both", func() { nn.Attention(x, x, x, causal, nn.WithAllowed(x)) }},
		{"WithCausal or WithCausalAtEnd, not both", func() { nn.Attention(x, x, x, causal, causalAtEnd) }},
		{"there are 3 queries and 2 keys", func() {
			keys := torch.Ones([]int{1, 2, 4})
			nn.Attention(torch.Ones([]int{1, 3, 4}), keys, keys, causalAtEnd)
		}},
		{"does not take WithMask; it takes WithAllowed", func() { nn.Attention(x, x, x, nn.WithMask(x)) }},
		{"[5 3 4], [5 2 4] and [5 2 4], but must be [length, batch, features]", func() { mha.Forward(x, r(5, 2, 4), r(5, 2, 4)) }},
		{"as many keys as values", func() { mha.Forward(x, x, r(4, 3, 4)) }},
		{"with [4 4 4] features", func() { mha.Forward(r(), x, x) }},
		{"the mask has shape [3 3], but must be [5 5] or [6 5 5]", func() { mha.Forward(x, x, x, nn.WithMask(r(3, 3))) }},
		{"the padding mask has shape [5 3], but must be [3 5]", func() { mha.Forward(x, x, x, nn.WithPaddingMask(r(5, 3))) }},
		{"bool or floating-point, not int64", func() { mha.Forward(x, x, x, nn.WithMask(r(5, 5).To(torch.Int64))) }},

		{"the input must be [length, batch, 3] or [length, 3], and not empty, but is [5 3 4]", func() { lstm.Forward(x, nil, nil) }},
		{"but is [0 2 3]", func() { lstm.Forward(r(0, 2, 3), nil, nil) }},
		{"but is []", func() { gru.Forward(r(), nil) }},
		{"a state has shape [1 1 4], but must have [1 2 4]", func() { lstm.Forward(steps, nil, r(1, 1, 4)) }},
		{"must have the same dtype", func() { lstm.Forward(steps.To(torch.Float64), nil, nil) }},
		{"aten::lstm", func() { lstm.Forward(steps, r(1, 2, 4).To(torch.Int8), nil) }},
		{"aten::lstm", func() { lstm.Forward(steps, r(1, 2, 4).To(torch.BFloat16), nil) }},
		{"aten::lstm", func() { nn.NewLSTM(3, 4, nn.WithDType(torch.BFloat16)).Forward(steps, nil, nil) }},
		{"needs 2 lengths from 1 to 5, not [6 1]", func() { gru.Forward(steps, nil, nn.WithLengths([]int{6, 1})) }},
		{"needs 2 lengths from 1 to 5, not []", func() { gru.Forward(steps, nil, nn.WithLengths([]int{})) }},
		{"there are 1 weights, but must be 4", func() {
			broken := nn.Clone(gru)
			broken.Weights = broken.Weights[:1]
			broken.Forward(steps, nil)
		}},
		{"weight_hh_l0 has shape [1], but must have [16 4]", func() {
			broken := nn.Clone(lstm)
			broken.Weights[1].Tensor = r(1)
			broken.Forward(steps, nil, nil)
		}},
	}
	for _, reduction := range []string{"sum", "mean", "max"} {
		bag := nn.NewEmbeddingBag(4, 2, nn.WithReduction(reduction))
		refusals = append(refusals, []refusal{
			{"never fall", func() { bag.Forward(ints(0, 1, 2), ints(0, 1_000_000, 2)) }},
			{"must start at 0", func() { bag.Forward(ints(0, 1, 2), ints()) }},
			{"embedding_bag", func() { bag.Forward(ints(0, 1<<40), ints(0)) }},
			{"embedding_bag", func() { bag.Forward(ints(0, -1), ints(0)) }},
			{"with nil offsets", func() { bag.Forward(ints(0, 1), nil) }},
			{"WithWeight needs", func() { bag.Forward(ints(0, 1), ints(0), nn.WithWeight(r(3))) }},
		}...)
	}
	for _, literal := range []func(){
		func() { new(nn.Conv).Forward(x) },
		func() { new(nn.Pool).Forward(x) },
		func() { new(nn.BatchNorm).Forward(x) },
		func() { new(nn.LayerNorm).Forward(x) },
		func() { new(nn.RMSNorm).Forward(x) },
		func() { new(nn.GroupNorm).Forward(x) },
		func() { new(nn.MultiheadAttention).Forward(x, x, x) },
		func() { new(nn.LSTM).Forward(x, nil, nil) },
	} {
		refusals = append(refusals, refusal{"make it with a constructor", literal})
	}
	assertRefusals(t, refusals)
}
