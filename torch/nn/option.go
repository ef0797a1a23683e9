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
