package nn

import "github.com/gallop-ml/gallop/torch"

// Option is an optional setting of a layer, loss or initialiser. Each is named after PyTorch's
// keyword and has its default. A function's comment lists those that it takes, and any other is an
// error. Of two that are alike the last counts, and the zero Option is ignored.
type Option struct {
	name  string
	value any
}

// WithDType sets the dtype in which a layer's weights are drawn. Every layer with weights takes it.
func WithDType(dtype torch.DType) Option { return Option{"WithDType", dtype} }

// WithDevice sets the device on which a layer's weights are drawn. Every layer with weights takes it.
func WithDevice(device torch.Device) Option { return Option{"WithDevice", device} }

// WithBias says whether a layer has a bias, as it does by default.
func WithBias(on bool) Option { return Option{"WithBias", on} }

// WithLenient lets [LoadStateDict] pass over missing and unexpected keys, but not wrong shapes. It
// lists them in skipped, unless that is nil.
func WithLenient(skipped *Skipped) Option { return Option{"WithLenient", skipped} }

// WithInnermost puts a wrapper inside all those without this option, whenever they are attached. It is
// for one that replaces a module's arithmetic and does not call next, as fp8 does. Attaching an equal
// one again changes nothing.
func WithInnermost(on bool) Option { return Option{"WithInnermost", on} }

// WithCloned says whether [Clone] copies a wrapper, as it does by default. Turn it off for one that
// belongs to a run rather than to the model, such as one that talks to other ranks.
func WithCloned(on bool) Option { return Option{"WithCloned", on} }

// WithKeepProducts makes [Recompute] keep the results of matrix products, as
// torch.SelectiveCheckpoint does.
func WithKeepProducts(on bool) Option { return Option{"WithKeepProducts", on} }

// WithFrozen says whether a [MovingAverage] has the parameters too that are frozen when it is made, as it does by
// default. Turn it off for an adapter on a large base.
func WithFrozen(on bool) Option { return Option{"WithFrozen", on} }

// WithStride sets a window's step: one size, or one for each dimension. The default is 1 for a
// convolution, and the window's size for pooling.
func WithStride(sizes ...int) Option { return Option{"WithStride", sizes} }

// WithPadding pads both sides of the input: by one size, or one for each dimension.
func WithPadding(sizes ...int) Option { return Option{"WithPadding", sizes} }

// WithSamePadding pads a convolution of stride 1 so that it keeps its input's size.
func WithSamePadding() Option { return Option{"WithSamePadding", true} }

// WithPaddingMode pads a convolution with "zeros" (the default), "reflect", "replicate" or "circular".
func WithPaddingMode(mode string) Option { return Option{"WithPaddingMode", mode} }

// WithOutputPadding adds to one side of a transposed convolution's output.
func WithOutputPadding(sizes ...int) Option { return Option{"WithOutputPadding", sizes} }

// WithDilation sets the distance between a window's elements. The default is 1.
func WithDilation(sizes ...int) Option { return Option{"WithDilation", sizes} }

// WithGroups splits a convolution's channels into groups that do not mix.
func WithGroups(groups int) Option { return Option{"WithGroups", groups} }

// WithCeilMode makes pooling keep a last window that is not full.
func WithCeilMode(on bool) Option { return Option{"WithCeilMode", on} }

// WithCountIncludePad says whether average pooling counts the padding, as it does by default.
func WithCountIncludePad(on bool) Option { return Option{"WithCountIncludePad", on} }

// WithEps sets the small number that keeps a division finite.
func WithEps(eps float64) Option { return Option{"WithEps", eps} }

// WithAffine says whether a normalisation has a weight and a bias, as it does by default.
func WithAffine(on bool) Option { return Option{"WithAffine", on} }

// WithMomentum sets a batch's share in the running statistics. The default is 0.1.
func WithMomentum(momentum float64) Option { return Option{"WithMomentum", momentum} }

// WithCumulativeAverage gives all batches an equal share in the running statistics, as PyTorch's
// momentum=None does.
func WithCumulativeAverage() Option { return Option{"WithCumulativeAverage", true} }

// WithTrackRunningStats says whether batch norm keeps statistics for evaluation, as it does by default.
func WithTrackRunningStats(on bool) Option { return Option{"WithTrackRunningStats", on} }

// WithPaddingIndex names an embedding's row that starts at zero and is not trained. A negative
// index counts from the end.
func WithPaddingIndex(index int) Option { return Option{"WithPaddingIndex", index} }

// WithMaxNorm scales the rows that an embedding looks up, in place, down to this Euclidean norm.
func WithMaxNorm(norm float64) Option { return Option{"WithMaxNorm", norm} }

// WithScaleGradByFreq divides a row's gradient by the number of times that the batch uses it.
func WithScaleGradByFreq(on bool) Option { return Option{"WithScaleGradByFreq", on} }

// WithSparse gives an embedding a sparse gradient.
func WithSparse(on bool) Option { return Option{"WithSparse", on} }

// WithReduction says how values are combined: "mean" (the default), "sum" or "none" for a loss,
// also "batchmean" for [KLDiv], and "mean", "sum" or "max" for an [EmbeddingBag].
func WithReduction(how string) Option { return Option{"WithReduction", how} }

// WithWeight weights a loss's classes or elements, or the indices of an [EmbeddingBag].
func WithWeight(weight *torch.Tensor) Option { return Option{"WithWeight", weight} }

// WithIgnoreIndex sets the target that adds nothing to a loss. The default is -100.
func WithIgnoreIndex(index int) Option { return Option{"WithIgnoreIndex", index} }

// WithLabelSmoothing mixes this share of a uniform distribution into the targets.
func WithLabelSmoothing(share float64) Option { return Option{"WithLabelSmoothing", share} }

// WithChunkSize sets how many rows of logits [LinearCrossEntropy] holds at a time.
func WithChunkSize(rows int) Option { return Option{"WithChunkSize", rows} }

// WithPositiveWeight weights the positive examples of each class in [BCEWithLogits].
func WithPositiveWeight(weight *torch.Tensor) Option { return Option{"WithPositiveWeight", weight} }

// WithLogTarget says that the target of [KLDiv] holds log-probabilities.
func WithLogTarget(on bool) Option { return Option{"WithLogTarget", on} }

// WithAlpha sets how far below zero [NewELU] reaches. The default is 1.
func WithAlpha(alpha float64) Option { return Option{"WithAlpha", alpha} }

// WithBeta sets the sharpness of [NewSoftplus]. The default is 1.
func WithBeta(beta float64) Option { return Option{"WithBeta", beta} }

// WithDims sets the first and last dimension that [NewFlatten] joins. The defaults are 1 and -1.
func WithDims(first, last int) Option { return Option{"WithDims", [2]int{first, last}} }

// WithThreshold sets the error at which [Huber] (delta) and [SmoothL1] (beta) turn from quadratic
// to linear, by default 1, and the βx above which [NewSoftplus] is linear, by default 20.
func WithThreshold(threshold float64) Option { return Option{"WithThreshold", threshold} }

// WithMargin sets a loss's margin.
func WithMargin(margin float64) Option { return Option{"WithMargin", margin} }

// WithBlank sets the blank class of [CTC]. The default is 0.
func WithBlank(class int) Option { return Option{"WithBlank", class} }

// WithZeroInfinity makes [CTC] give no loss and no gradient for an input too short for its target.
func WithZeroInfinity(on bool) Option { return Option{"WithZeroInfinity", on} }

// WithIncludeLastOffset says that the offsets of an [EmbeddingBag] end with the number of indices.
func WithIncludeLastOffset(on bool) Option { return Option{"WithIncludeLastOffset", on} }

// WithApproximate chooses GELU's formula: "none" (the default) or "tanh".
func WithApproximate(formula string) Option { return Option{"WithApproximate", formula} }

// WithDropout sets the probability of dropout inside attention, a transformer or a recurrent layer.
func WithDropout(p float64) Option { return Option{"WithDropout", p} }

// WithBatchFirst makes sequences [batch, length, features], and not [length, batch, features].
func WithBatchFirst(on bool) Option { return Option{"WithBatchFirst", on} }

// WithKeyValueSizes sets the features of attention's keys and values (kdim and vdim), where they
// differ from the queries'.
func WithKeyValueSizes(key, value int) Option { return Option{"WithKeyValueSizes", [2]int{key, value}} }

// WithAddBiasKV appends a learned key and value to every sequence.
func WithAddBiasKV(on bool) Option { return Option{"WithAddBiasKV", on} }

// WithAddZeroAttn appends a key and a value of zeros to every sequence.
func WithAddZeroAttn(on bool) Option { return Option{"WithAddZeroAttn", on} }

// WithCausal hides from each query the keys that come after it. Unlike is_causal in PyTorch's
// layers, it is no hint and needs no mask.
//
// As in PyTorch, the first query stands at the first key. So one query sees only the first of five
// cached keys: for those, use [WithCausalAtEnd].
func WithCausal(on bool) Option { return Option{"WithCausal", on} }

// WithCausalAtEnd is [WithCausal] with the last query at the last key, as decoding with a cache needs.
// It is PyTorch's causal_lower_right. With as many queries as keys, the two are the same.
func WithCausalAtEnd(on bool) Option { return Option{"WithCausalAtEnd", on} }

// WithMask hides keys from queries where a bool mask is true, or adds a floating-point one to the
// scores. Its shape is [queries, keys] or [batch × heads, queries, keys].
func WithMask(mask *torch.Tensor) Option { return Option{"WithMask", mask} }

// WithPaddingMask is [WithMask] for all queries alike. Its shape is [batch, keys].
func WithPaddingMask(mask *torch.Tensor) Option { return Option{"WithPaddingMask", mask} }

// WithMemoryMask is [WithMask] for a decoder's attention to its memory.
func WithMemoryMask(mask *torch.Tensor) Option { return Option{"WithMemoryMask", mask} }

// WithMemoryPaddingMask is [WithPaddingMask] for a decoder's attention to its memory.
func WithMemoryPaddingMask(mask *torch.Tensor) Option { return Option{"WithMemoryPaddingMask", mask} }

// WithAllowed is the mask of [Attention]. As in PyTorch, a bool one has the opposite sense of
// [WithMask]: true lets a query see a key. A floating-point one is added to the scores.
func WithAllowed(mask *torch.Tensor) Option { return Option{"WithAllowed", mask} }

// WithScale sets the factor of attention's scores. The default is 1/√features.
func WithScale(scale float64) Option { return Option{"WithScale", scale} }

// WithGroupedQuery lets several heads of queries share one head of keys and values.
func WithGroupedQuery(on bool) Option { return Option{"WithGroupedQuery", on} }

// WithFeedForward sets the width inside a transformer layer's feed-forward block. The default is 2048.
func WithFeedForward(width int) Option { return Option{"WithFeedForward", width} }

// WithActivation sets the activation of a transformer layer. The default is [NewReLU].
func WithActivation(activation Layer) Option { return Option{"WithActivation", &activation} }

// WithNormFirst makes a transformer layer normalise before each block, and not after it.
func WithNormFirst(on bool) Option { return Option{"WithNormFirst", on} }

// WithLayers sets how many recurrent layers are stacked. The default is 1.
func WithLayers(count int) Option { return Option{"WithLayers", count} }

// WithBidirectional makes a recurrent layer read its sequences in both directions.
func WithBidirectional(on bool) Option { return Option{"WithBidirectional", on} }

// WithProjection projects an [LSTM]'s hidden state down to this size.
func WithProjection(size int) Option { return Option{"WithProjection", size} }

// WithLengths gives the true length of each padded sequence, in any order, and stands for PyTorch's
// packed sequences. A recurrent layer's state stops at that length, and its later outputs are zero.
func WithLengths(lengths []int) Option { return Option{"WithLengths", lengths} }

// WithGenerator makes an initialiser draw from this generator, and not its device's default one.
func WithGenerator(generator *torch.Generator) Option { return Option{"WithGenerator", generator} }

// WithGain scales what an initialiser draws. See [Gain].
func WithGain(gain float64) Option { return Option{"WithGain", gain} }

// WithFanOut makes a Kaiming initialiser keep the variance of the backward pass, not the forward one.
func WithFanOut(on bool) Option { return Option{"WithFanOut", on} }

// WithNegativeSlope sets the slope of a leaky ReLU below zero.
func WithNegativeSlope(slope float64) Option { return Option{"WithNegativeSlope", slope} }
