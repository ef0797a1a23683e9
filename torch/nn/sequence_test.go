package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var batchFirst, causal = nn.WithBatchFirst(true), nn.WithCausal(true)

var causalAtEnd = nn.WithCausalAtEnd(true)

const atEnd = "F.scaled_dot_product_attention(*x, attn_mask=causal_lower_right(x[0].size(2), x[1].size(2)))"

func attendAtEnd(x tensors) *torch.Tensor { return nn.Attention(x[0], x[1], x[2], causalAtEnd) }

func TestAttentionMatchesPyTorch(t *testing.T) {
	type M = *nn.MultiheadAttention
	mha := func(options ...nn.Option) func() M {
		return func() M { return nn.NewMultiheadAttention(8, 2, options...) }
	}
	const plain, self, cross = "nn.MultiheadAttention(8, 2)", "m(x[0], x[0], x[0], need_weights=False", "m(x[0], x[1], x[1], need_weights=False"
	const qkv = "r(2, 4, 5, 6), r(2, 4, 7, 6), r(2, 4, 7, 6)"
	selfForward := func(m M, x tensors) tensors { return list(m.Forward(x[0], x[0], x[0])) }
	compareAll(t, []comparison{
		module(plain, "r(5, 3, 8)", self+")[0]", mha(), selfForward),
		module("nn.MultiheadAttention(8, 2, 0.3, batch_first=True)", "r(3, 5, 8)", self+")[0]", mha(nn.WithDropout(0.3), batchFirst), selfForward),
		module("nn.MultiheadAttention(8, 2, batch_first=True)", "r(5, 8), padding(5, 3)[0]", self+", key_padding_mask=x[1])[0]", mha(batchFirst),
			func(m M, x tensors) tensors { return list(m.Forward(x[0], x[0], x[0], nn.WithPaddingMask(x[1]))) }),
		module(plain, "r(5, 3, 8)", self+", attn_mask=future(5), is_causal=True)[0]", mha(),
			func(m M, x tensors) tensors { return list(m.Forward(x[0], x[0], x[0], causal)) }),
		module(plain, "r(5, 3, 8), padding(5, 5, 2, 4)", self+", attn_mask=future(5), key_padding_mask=x[1])[0]", mha(),
			func(m M, x tensors) tensors {
				return list(m.Forward(x[0], x[0], x[0], causal, nn.WithPaddingMask(x[1])))
			}),
		module("nn.MultiheadAttention(8, 2, bias=False, batch_first=True)", "r(3, 5, 8), r(3, 4, 8), r(6, 5, 4)", cross+", attn_mask=x[2])[0]",
			mha(nn.WithBias(false), batchFirst),
			func(m M, x tensors) tensors { return list(m.Forward(x[0], x[1], x[1], nn.WithMask(x[2]))) }),
		module(plain, "r(5, 3, 8), r(4, 3, 8), r(4, 3, 8), future(5, 4)", "m(*x[:3], attn_mask=x[3], need_weights=False)[0]", mha(),
			func(m M, x tensors) tensors { return list(m.Forward(x[0], x[1], x[2], nn.WithMask(x[3]))) }),
		module("nn.MultiheadAttention(8, 2, kdim=3, vdim=5, add_bias_kv=True, add_zero_attn=True)", "r(5, 3, 8), r(4, 3, 3), r(4, 3, 5), padding(4, 4, 1, 2)",
			"m(*x, attn_mask=future(5, 4), need_weights=False)[0]", mha(nn.WithKeyValueSizes(3, 5), nn.WithAddBiasKV(true), nn.WithAddZeroAttn(true)),
			func(m M, x tensors) tensors {
				return list(m.Forward(x[0], x[1], x[2], causal, nn.WithPaddingMask(x[3])))
			}),
		module("nn.MultiheadAttention(8, 2, 0.2, batch_first=True)", "r(3, 5, 8)", "m(x[0], x[0], x[0], attn_mask=future(5), average_attn_weights=False)",
			mha(nn.WithDropout(0.2), batchFirst), func(m M, x tensors) tensors { return list(m.ForwardWithWeights(x[0], x[0], x[0], causal)) }),
		module(plain, "r(5, 8), r(4, 8)", "m(x[0], x[1], x[1], average_attn_weights=False)", mha(),
			func(m M, x tensors) tensors { return list(m.ForwardWithWeights(x[0], x[1], x[1])) }),
		function(atEnd, "r(2, 2, 1, 4), r(2, 2, 5, 4), r(2, 2, 5, 4)", attendAtEnd),
		function(atEnd, "r(2, 2, 3, 4), r(2, 2, 5, 4), r(2, 2, 5, 4)", attendAtEnd),
		function(atEnd, "r(2, 2, 5, 4), r(2, 2, 5, 4), r(2, 2, 5, 4)", attendAtEnd),
		module(plain, "r(2, 3, 8), r(5, 3, 8)", "m(x[0], x[1], x[1], need_weights=False, attn_mask=future(5)[3:])[0]", mha(),
			func(m M, x tensors) tensors { return list(m.Forward(x[0], x[1], x[1], causalAtEnd)) }),
		function("F.scaled_dot_product_attention(*x, is_causal=True)", "r(2, 2, 1, 4), r(2, 2, 5, 4), r(2, 2, 5, 4)",
			func(x tensors) *torch.Tensor { return nn.Attention(x[0], x[1], x[2], causal) }),
		function("F.scaled_dot_product_attention(*x, is_causal=True)", qkv,
			func(x tensors) *torch.Tensor { return nn.Attention(x[0], x[1], x[2], causal) }),
		function("F.scaled_dot_product_attention(*x, dropout_p=0.3, scale=0.5)", qkv+", ~future(5, 7)", func(x tensors) *torch.Tensor {
			return nn.Attention(x[0], x[1], x[2], nn.WithAllowed(x[3]), nn.WithDropout(0.3), nn.WithScale(0.5))
		}),
		function("F.scaled_dot_product_attention(*x, enable_gqa=True)", "r(2, 4, 5, 6), r(2, 2, 7, 6), r(2, 2, 7, 6)",
			func(x tensors) *torch.Tensor { return nn.Attention(x[0], x[1], x[2], nn.WithGroupedQuery(true)) }),
	})
}

func TestTransformersMatchPyTorch(t *testing.T) {
	type (
		E = *nn.TransformerEncoderLayer
		D = *nn.TransformerDecoderLayer
	)
	narrow := nn.WithFeedForward(12)
	unusual := []nn.Option{
		narrow, nn.WithDropout(0.2), nn.WithActivation(nn.NewGELU()), nn.WithEps(1e-3), batchFirst, nn.WithNormFirst(true), nn.WithBias(false),
	}
	compareAll(t, []comparison{
		module("nn.TransformerEncoderLayer(4, 2)", "r(5, 3, 4)", "m(*x)", func() E { return nn.NewTransformerEncoderLayer(4, 2) },
			func(m E, x tensors) tensors { return list(m.Forward(x[0])) }),
		module("nn.TransformerEncoderLayer(8, 2, 12, 0.2, 'gelu', 1e-3, True, True, False)", "r(3, 5, 8), future(5), padding(5, 5, 2, 3)", "m(*x)",
			func() E { return nn.NewTransformerEncoderLayer(8, 2, unusual...) },
			func(m E, x tensors) tensors {
				return list(m.Forward(x[0], nn.WithMask(x[1]), nn.WithPaddingMask(x[2])))
			}),
		module("nn.TransformerDecoderLayer(8, 2, 12, dtype=f64)", "r(5, 3, 8, dtype=f64), r(4, 3, 8, dtype=f64)", "m(*x)",
			func() D { return nn.NewTransformerDecoderLayer(8, 2, narrow, nn.WithDType(torch.Float64)) },
			func(m D, x tensors) tensors { return list(m.Forward(x[0], x[1])) }),
		module("nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, activation=nn.PReLU(), batch_first=True), 3, nn.LayerNorm(8))", "r(3, 5, 8)",
			"m(x[0], future(5))", func() *nn.TransformerEncoder {
				block := nn.NewTransformerEncoderLayer(8, 2, narrow, nn.WithActivation(nn.NewPReLU(1)), batchFirst)
				return nn.NewTransformerEncoder(block, 3, nn.NewLayerNorm(8))
			}, func(m *nn.TransformerEncoder, x tensors) tensors { return list(m.Forward(x[0], causal)) }),
		module("nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 12, 0.2, 'gelu', 1e-3, True, True, False), 2)",
			"r(3, 5, 8), r(3, 4, 8), future(5), future(5, 4), padding(5, 5, 2, 3), padding(4, 1, 4, 3)", "m(*x)",
			func() *nn.TransformerDecoder {
				return nn.NewTransformerDecoder(nn.NewTransformerDecoderLayer(8, 2, unusual...), 2, nil)
			},
			func(m *nn.TransformerDecoder, x tensors) tensors {
				return list(m.Forward(x[0], x[1], causal, nn.WithMemoryMask(x[3]), nn.WithPaddingMask(x[4]), nn.WithMemoryPaddingMask(x[5])))
			}),
	})
}

func TestLayersMatchPyTorchUnderAutocast(t *testing.T) {
	comparisons := []comparison{
		layer("nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3), nn.LayerNorm(3))", "r(4, 1, 4, 4)", func() L {
			return nn.NewSequential(nn.NewConv2d(1, 2, 3), nn.NewBatchNorm(2), nn.NewFlatten(), nn.NewLinear(8, 3), nn.NewLayerNorm(3))
		}),
		module("nn.TransformerDecoderLayer(8, 2, 12)", "r(5, 3, 8), r(4, 3, 8), padding(5, 5, 2, 3)", "m(*x[:2], future(5), None, x[2])",
			func() *nn.TransformerDecoderLayer { return nn.NewTransformerDecoderLayer(8, 2, nn.WithFeedForward(12)) },
			func(m *nn.TransformerDecoderLayer, x tensors) tensors {
				return list(m.Forward(x[0], x[1], causal, nn.WithPaddingMask(x[2])))
			}),
		module("nn.GRU(3, 4)", "r(5, 2, 3)", "m(x[0])", func() *nn.GRU { return nn.NewGRU(3, 4) },
			func(m *nn.GRU, x tensors) tensors { return list(m.Forward(x[0], nil)) }),
	}
	for i, c := range comparisons {
		comparisons[i].call = "autocast(lambda: " + c.call + ")"
		comparisons[i].forward = func(model any, x tensors) (y tensors) {
			amp.Autocast(torch.CPU, amp.BFloat16, func() { y = c.forward(model, x) })
			return y
		}
	}
	compareAll(t, comparisons)
}

// With no gradients and batch_first, PyTorch evaluates by a fused kernel that rounds differently.
func TestEncoderIsCloseToPyTorchsInferencePath(t *testing.T) {
	py := oracle.Run(t, `
		m, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval(), torch.randn(3, 5, 8)
		with torch.no_grad(): y = m(x)`, nil)
	model := nn.NewTransformerEncoderLayer(8, 2, nn.WithFeedForward(12), batchFirst)
	require.NoError(t, nn.LoadStateDict(model, py.Dict("m.state_dict()")))
	nn.Eval(model)
	torch.InferenceMode(func() { oracle.Close(t, py.Tensor("y"), model.Forward(py.Tensor("x")), 1e-5) })
}

func TestRecurrentLayersMatchPyTorch(t *testing.T) {
	lstm := func(options ...nn.Option) func() *nn.LSTM {
		return func() *nn.LSTM { return nn.NewLSTM(3, 4, options...) }
	}
	gru := func(options ...nn.Option) func() *nn.GRU {
		return func() *nn.GRU { return nn.NewGRU(3, 4, options...) }
	}
	lstmFromZero := func(m *nn.LSTM, x tensors) tensors { return list(m.Forward(x[0], nil, nil)) }
	lstmFromState := func(m *nn.LSTM, x tensors) tensors { return list(m.Forward(x[0], x[1], x[2])) }
	deep := []nn.Option{nn.WithLayers(2), batchFirst, nn.WithDropout(0.3), nn.WithBidirectional(true)}
	compareAll(t, []comparison{
		module("nn.LSTM(3, 4)", "r(5, 2, 3)", "m(x[0])", lstm(), lstmFromZero),
		module("nn.LSTM(3, 4, 2, True, True, 0.3, True)", "r(2, 5, 3), r(4, 2, 4), r(4, 2, 4)", "m(x[0], x[1:])", lstm(deep...), lstmFromState),
		module("nn.LSTM(3, 4, 2, False, proj_size=2)", "r(5, 2, 3)", "m(x[0])", lstm(nn.WithLayers(2), nn.WithBias(false), nn.WithProjection(2)), lstmFromZero),
		module("nn.LSTM(3, 4, batch_first=True)", "r(5, 3), r(1, 4), r(1, 4)", "m(x[0], x[1:])", lstm(batchFirst), lstmFromState),
		module("nn.LSTM(3, 4, 2, True, True, 0.3, True)", "r(4, 6, 3), r(4, 4, 4), r(4, 4, 4)", "packed(m, x[0], [2, 5, 1, 2], x[1:])", lstm(deep...),
			func(m *nn.LSTM, x tensors) tensors {
				return list(m.Forward(x[0], x[1], x[2], nn.WithLengths([]int{2, 5, 1, 2})))
			}),
		module("nn.GRU(3, 4)", "r(5, 3)", "m(x[0])", gru(), func(m *nn.GRU, x tensors) tensors { return list(m.Forward(x[0], nil)) }),
		module("nn.GRU(3, 4, 2, True, True, 0.3, True)", "r(2, 5, 3), r(4, 2, 4)", "m(*x)", gru(deep...),
			func(m *nn.GRU, x tensors) tensors { return list(m.Forward(x[0], x[1])) }),
		module("nn.GRU(3, 4, bias=False)", "r(5, 3, 3)", "packed(m, x[0], [3, 5, 4])", gru(nn.WithBias(false)),
			func(m *nn.GRU, x tensors) tensors { return list(m.Forward(x[0], nil, nn.WithLengths([]int{3, 5, 4}))) }),
	})
}
