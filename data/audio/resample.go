package audio

import (
	"math"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// The filter is a sinc under a Hann window, with torchaudio's default settings.
const (
	zeroCrossings = 6    // on each side
	rolloff       = 0.99 // the cutoff, as a share of half the lower rate
)

// Resample converts a sound of [..., frames] from one rate to another, as torchaudio's resample does by
// default. The result has frames × to / from frames, rounded up.
func Resample(samples *torch.Tensor, from, to int) *torch.Tensor {
	if min(from, to) < 1 || max(from, to) > maxRate {
		native.Fail("audio: cannot resample from %d to %d Hz: rates are between 1 and %d", from, to, maxRate)
	}
	return inFullPrecision("Resample", samples, newResampler(from, to).apply)
}

// resampler turns each period of in frames into out frames. Each of those has a filter of its own: its phase.
type resampler struct {
	in, out int
	cutoff  float64 // the filter's zero crossings for each frame of input
	reach   int     // frames of input on each side of an output that count towards it
}

func newResampler(from, to int) resampler {
	divisor := from
	for rest := to; rest > 0; {
		divisor, rest = rest, divisor%rest
	}
	r := resampler{in: from / divisor, out: to / divisor, cutoff: rolloff * float64(min(from, to)) / float64(from)}
	r.reach = int(math.Ceil(zeroCrossings / r.cutoff))
	return r
}

func (r resampler) length(frames int) int { return ceilDiv(frames*r.out, r.in) }

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func (r resampler) apply(x *torch.Tensor) *torch.Tensor {
	if r.in == r.out || x.Size(-1) == 0 {
		return x.To() // a handle of its own
	}
	rows, leading := rowsOf(x, 1)
	frames := rows.Size(1)
	periods := ceilDiv(frames, r.in)
	padded := rows.Unsqueeze(1).Pad([]int{r.reach, periods*r.in - frames + r.reach})
	// One kernel for all phases would be as long as a period, and nearly all zeros: gigabytes for rates with no
	// common factor. So each convolution takes only the phases that lie within about this many frames.
	const span = 128
	group := ceilDiv(span*r.out, r.in)
	var parts []*torch.Tensor
	for phase := 0; phase < r.out; phase += group {
		kernel, offset := r.kernel(phase, min(phase+group, r.out))
		input := padded.Narrow(2, offset, (periods-1)*r.in+kernel.Size(2))
		parts = append(parts, aten.Conv1d(input, kernel.To(x.Device(), x.DType()), torch.Arg("stride", []int{r.in})))
	}
	length := r.length(frames)
	return torch.Cat(parts, 1).Transpose(1, 2).Flatten(1).Narrow(1, 0, length).Reshape(append(leading, length)...)
}

// kernel returns the filters of a run of phases, and where in a padded period they start.
func (r resampler) kernel(first, end int) (kernel *torch.Tensor, offset int) {
	offset = first * r.in / r.out
	taps := (end-1)*r.in/r.out - offset + 2*r.reach + 1
	weights := make([]float64, (end-first)*taps)
	for phase := first; phase < end; phase++ {
		centre := float64(phase*r.in)/float64(r.out) - float64(offset-r.reach)
		for tap := range taps {
			t := math.Pi * r.cutoff * (float64(tap) - centre)
			if math.Abs(t) >= math.Pi*zeroCrossings {
				continue
			}
			window := math.Cos(t / (2 * zeroCrossings))
			weight := r.cutoff * window * window
			if t != 0 {
				weight *= math.Sin(t) / t
			}
			weights[(phase-first)*taps+tap] = weight
		}
	}
	return torch.FromSlice(weights, end-first, 1, taps), offset
}

// source returns the frames of input that an excerpt of the output depends on. They start at a period, so
// resampling them alone gives the same excerpt, after skip frames.
func (r resampler) source(start, frames int) (from, count, skip int) {
	if r.in == r.out {
		return start, frames, 0
	}
	period := max(0, start*r.in/r.out-r.reach) / r.in
	from = period * r.in
	return from, ceilDiv((start+frames)*r.in, r.out) + r.reach - from, start - period*r.out
}
