package audio

import (
	"cmp"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// STFT is a short-time Fourier transform with a periodic Hann window. Column i is centred on frame i × Hop, and
// the sound is mirrored beyond its ends. It is torchaudio's Spectrogram with power=None.
type STFT struct {
	// Size is the number of points in each FFT, or n_fft.
	Size int
	// Hop is the number of frames from one column to the next. It is required, since libraries differ on its default.
	Hop int
	// Window is the window's length, at most Size. 0 means Size.
	Window int
}

func (s STFT) check() {
	if s.Size < 2 || s.Hop < 1 || s.Window < 0 || s.Window > s.Size {
		native.Fail("audio: the STFT is %+v: it needs a Size of at least 2, a Hop of at least 1, and a Window no longer than Size", s)
	}
}

func (s STFT) bins() int { return s.Size/2 + 1 }

func (s STFT) options(device torch.Device, dtype torch.DType) []torch.Option {
	length := cmp.Or(s.Window, s.Size)
	return []torch.Option{torch.Arg("hop_length", s.Hop), torch.Arg("win_length", length), torch.Arg("window", aten.HannWindow(length, device, dtype))}
}

// Forward turns a sound of [..., frames] into a complex spectrogram of [..., Size/2 + 1, columns]. For an
// even Size there are frames/Hop + 1 columns. The sound must be longer than Size/2.
func (s STFT) Forward(samples *torch.Tensor) *torch.Tensor {
	s.check()
	return inFullPrecision("an STFT", samples, func(x *torch.Tensor) *torch.Tensor {
		frames, edge := x.Size(-1), s.Size/2
		if frames <= edge {
			native.Fail("audio: an STFT of Size %d needs more than %d frames, but the sound has the shape %v: pad its last dimension", s.Size, edge, x.Shape())
		}
		rows, leading := rowsOf(x, 1)
		// On a GPU, the gradient of libtorch's own reflection has no deterministic algorithm.
		mirrored := torch.Cat([]*torch.Tensor{rows.Narrow(1, 1, edge).Flip(1), rows, rows.Narrow(1, frames-edge-1, edge).Flip(1)}, 1)
		y := mirrored.STFT(s.Size, append(s.options(x.Device(), x.DType()), torch.Arg("center", false), torch.Arg("return_complex", true))...)
		return y.Reshape(append(leading, y.Size(1), y.Size(2))...)
	})
}

// Inverse turns a complex spectrogram back into a sound of [..., frames]. The windows must overlap, so
// Hop must be less than their length.
func (s STFT) Inverse(spectrogram *torch.Tensor, frames int) *torch.Tensor {
	s.check()
	if !spectrogram.DType().IsComplex() || spectrogram.Dim() < 2 || spectrogram.Size(-2) != s.bins() {
		native.Fail("audio: the inverse STFT got %s of shape %v: give a complex spectrogram of [..., %d, columns]", spectrogram.DType(), spectrogram.Shape(), s.bins())
	}
	if frames < 1 || s.Hop >= cmp.Or(s.Window, s.Size) {
		native.Fail("audio: cannot invert the STFT %+v to %d frames: it needs at least one, and a Hop shorter than the window", s, frames)
	}
	return torch.Tidy(func() *torch.Tensor {
		whole, part := torch.Complex64, torch.Float32
		if spectrogram.DType() == torch.Complex128 {
			whole, part = torch.Complex128, torch.Float64
		}
		rows, leading := rowsOf(spectrogram.To(whole), 2)
		return rows.ISTFT(s.Size, append(s.options(rows.Device(), part), torch.Arg("length", frames))...).Reshape(append(leading, frames)...)
	})
}
