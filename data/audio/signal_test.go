package audio

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/nn"
)

func noise(shape ...int) *torch.Tensor {
	torch.ManualSeed(1)
	return torch.Rand(shape).MulScalar(2).SubScalar(1)
}

// requireNear allows each element an error of a share of the largest one wanted.
func requireNear(t *testing.T, want, got *torch.Tensor, share float64) {
	t.Helper()
	require.Equal(t, want.Shape(), got.Shape())
	require.Equal(t, want.DType(), got.DType())
	off := got.Sub(want).Abs().Max().Item() / want.Abs().Max().Item()
	t.Logf("off by %.1e", off)
	require.LessOrEqual(t, off, share)
}

// requireAsTorchaudio compares f(x), and the gradient of a random projection of it, with an expression's.
func requireAsTorchaudio(t *testing.T, x *torch.Tensor, f nn.Func, expression string, share float64) {
	t.Helper()
	x = x.Detach().SetRequiresGrad(true)
	y := f(x)
	weights := y.RandnLike()
	py := oracle.RunOldest(t, `
		import torchaudio.functional as AF, torchaudio.transforms as T
		y = eval(expression)
		y.backward(weights)
	`, oracle.Vars{"x": x, "weights": weights, "expression": expression})
	requireNear(t, py.Tensor("y.detach()"), y.Detach(), share)
	requireNear(t, py.Tensor("x.grad"), torch.Grad([]*torch.Tensor{y}, []*torch.Tensor{x}, torch.OutputGrads(weights))[0], share)
}

func TestResampleEqualsTorchaudio(t *testing.T) {
	for _, rates := range [][2]int{{44100, 16000}, {16000, 44100}, {48000, 16000}, {8000, 16000}, {22050, 24000}, {1001, 997}, {192000, 1000}, {5, 5}} {
		t.Run(fmt.Sprint(rates), func(t *testing.T) {
			f := func(x *torch.Tensor) *torch.Tensor { return Resample(x, rates[0], rates[1]) }
			call := fmt.Sprintf("AF.resample(x, %d, %d)", rates[0], rates[1])
			requireAsTorchaudio(t, noise(2, 2, 3001).To(torch.Float64), f, call, 1e-11)
			requireAsTorchaudio(t, noise(3).To(torch.Float64), f, call, 1e-11)
			requireAsTorchaudio(t, noise(2, 3001), f, fmt.Sprintf("AF.resample(x.double(), %d, %d).float()", rates[0], rates[1]), 2e-6)
			requireAsTorchaudio(t, noise(2, 3001), f, call, 2e-4) // in float32, torchaudio's own filter is this inexact
		})
	}
}

func TestResampleBetweenRatesWithNoCommonFactor(t *testing.T) {
	tone := func(rate int) *torch.Tensor {
		return torch.Arange(rate, torch.Float64).MulScalar(2000.0 / float64(rate)).Sin()
	}
	requireNear(t, tone(16000).Narrow(0, 10, 15980), Resample(tone(44101), 44101, 16000).Narrow(0, 10, 15980), 1e-3)
	require.Equal(t, []int{2, 0}, Resample(torch.Zeros([]int{2, 0}), 44101, 16000).Shape())
}

func TestSTFTAndItsInverseEqualTorchaudio(t *testing.T) {
	for _, s := range []STFT{{512, 128, 512}, {400, 160, 400}, {512, 100, 301}, {255, 64, 255}} {
		t.Run(fmt.Sprint(s), func(t *testing.T) {
			settings := fmt.Sprintf("n_fft=%d, hop_length=%d, win_length=%d", s.Size, s.Hop, s.Window)
			forward := func(x *torch.Tensor) *torch.Tensor { return aten.ViewAsReal(s.Forward(x)) }
			inverse := func(y *torch.Tensor) *torch.Tensor { return s.Inverse(aten.ViewAsComplex(y), 2001) }
			for _, x := range []*torch.Tensor{noise(2001), noise(2, 3, 2001)} {
				requireAsTorchaudio(t, x, forward, "torch.view_as_real(T.Spectrogram(power=None, "+settings+")(x))", 2e-6)
				requireAsTorchaudio(t, forward(x).RandnLike(), inverse, "T.InverseSpectrogram("+settings+")(torch.view_as_complex(x), 2001)", 2e-6)
				requireNear(t, x, inverse(forward(x)), 2e-6)
				requireNear(t, x.To(torch.Float64), inverse(forward(x.To(torch.Float64))), 1e-14)
			}
		})
	}
}

func TestMelEqualsTorchaudio(t *testing.T) {
	for settings, config := range map[string]MelConfig{
		`16000, 400, hop_length=200`: {STFT: STFT{Size: 400, Hop: 200}, Rate: 16000, Bands: 128},
		`16000, 400, hop_length=160, n_mels=80, norm="slaney", mel_scale="slaney"`: {STFT: STFT{Size: 400, Hop: 160}, Rate: 16000, Bands: 80, Slaney: true},
		`22050, 1024, 800, 256, 50, 8000, n_mels=64, power=1`:                      {STFT{1024, 256, 800}, 22050, 64, 50, 8000, 1, false},
		`11025, 255, 255, 64, 1500, n_mels=10, norm="slaney", mel_scale="slaney"`:  {STFT{255, 64, 0}, 11025, 10, 1500, 0, 2, true},
	} {
		t.Run(settings, func(t *testing.T) {
			requireAsTorchaudio(t, noise(2, 1, 4000), NewMel(config).Forward, "T.MelSpectrogram("+settings+")(x)", 5e-5)
		})
	}
}

var (
	someSTFT = STFT{Size: 256, Hop: 64}
	someMel  = MelConfig{STFT: someSTFT, Rate: 16000, Bands: 20}
)

func transforms() map[string]nn.Func {
	return map[string]nn.Func{
		"resample": func(x *torch.Tensor) *torch.Tensor { return Resample(x, 44100, 16000) },
		"stft":     func(x *torch.Tensor) *torch.Tensor { return aten.ViewAsReal(someSTFT.Forward(x)) },
		"inverse":  func(x *torch.Tensor) *torch.Tensor { return someSTFT.Inverse(someSTFT.Forward(x), x.Size(-1)) },
		"mel":      NewMel(someMel).Forward,
	}
}

func TestAutocastChangesNothing(t *testing.T) {
	for name, f := range transforms() {
		for precision, dtype := range map[amp.Precision]torch.DType{amp.BFloat16: torch.BFloat16, amp.Float16: torch.Float16} {
			x := noise(2, 1000).MulScalar(100).To(dtype).SetRequiresGrad(true)
			var got *torch.Tensor
			amp.Autocast(torch.CPU, precision, func() { got = f(x) })
			oracle.Equal(t, f(x.To(torch.Float32)), got, name)
			got.Mean().Backward()
			require.Equal(t, dtype, x.Grad().DType())
		}
	}
}

func TestTransformsLeaveOnlyTheirResult(t *testing.T) {
	x := noise(1000)
	for name, f := range map[string]nn.Func{"same rate": func(x *torch.Tensor) *torch.Tensor { return Resample(x, 8, 8) }, "mel": NewMel(someMel).Forward} {
		torch.Scope(func() { f(x) })
		before := torch.LiveTensors()
		f(x).Free()
		require.LessOrEqual(t, torch.LiveTensors(), before, name)
		require.Equal(t, 1000, x.Numel(), name)
	}
}

func TestMelIsALayerThatTrainsAfterInference(t *testing.T) {
	mel := NewMel(someMel)
	model := nn.NewSequential(mel, nn.NewConv1d(20, 1, 1))
	torch.InferenceMode(func() { model.Forward(noise(1, 1000)) })
	silence := torch.Zeros([]int{1, 1000}).SetRequiresGrad(true)
	model.Forward(silence).Sum().Backward()
	oracle.Equal(t, silence.ZerosLike(), silence.Grad().Abs())
	require.Len(t, nn.StateDict(model), 2)
	oracle.Equal(t, model.Forward(noise(1, 1000)), nn.Clone(model).Forward(noise(1, 1000)))
}

func TestBadSettingsAreRefused(t *testing.T) {
	x := noise(1000)
	for message, f := range map[string]func(){
		"from 0 to 8000 Hz":        func() { Resample(x, 0, 8000) },
		"Resample got int16":       func() { Resample(x.To(torch.Int16), 1, 2) },
		"Hop:0":                    func() { STFT{Size: 64}.Forward(x) },
		"Window:65":                func() { STFT{64, 16, 65}.Forward(x) },
		"more than 128 frames":     func() { someSTFT.Forward(x.Unsqueeze(1)) },
		"give a complex":           func() { someSTFT.Inverse(someSTFT.Forward(x).Abs(), 1000) },
		"[..., 33, columns]":       func() { STFT{Size: 64, Hop: 16}.Inverse(someSTFT.Forward(x), 1000) },
		"shorter than the window":  func() { STFT{Size: 256, Hop: 256}.Inverse(someSTFT.Forward(x), 1000) },
		"Rate:0":                   func() { NewMel(MelConfig{STFT: someSTFT, Bands: 20}) },
		"Bands:0":                  func() { NewMel(MelConfig{STFT: someSTFT, Rate: 8000}) },
		"Bands:20 MinHz:0 MaxHz:8": func() { NewMel(MelConfig{STFT: someSTFT, Rate: 8000, Bands: 20, MaxHz: 8000}) },
	} {
		require.ErrorContains(t, torch.Try(f), message)
	}
}

func TestGPUTransformsEqualTheCPUs(t *testing.T) {
	device := gpu.Need(t, 1)
	for name, f := range transforms() {
		t.Run(name, func(t *testing.T) {
			run := func(device torch.Device) (y, grad *torch.Tensor) {
				x := noise(2, 1000).To(device).SetRequiresGrad(true)
				amp.Autocast(device, amp.Float16, func() { y = f(x) })
				require.Equal(t, device, y.Device())
				y.Square().Sum().Backward()
				return y.Detach().To(torch.CPU), x.Grad().To(torch.CPU)
			}
			want, wantGrad := run(torch.CPU)
			got, gotGrad := run(device)
			share := 1e-5
			if name == "resample" { // cuDNN may use TF32
				share = 5e-3
			}
			requireNear(t, want, got, share)
			requireNear(t, wantGrad, gotGrad, share)
		})
	}
}

func TestSimulatedMelDoesNotWaitForTheGPU(t *testing.T) {
	x, mel := noise(2, 1000).To(gpu.NeedSimulated(t, 1)), NewMel(someMel)
	mel.Forward(x)
	gpu.RequireNoHostWait(t, func() { mel.Forward(x) })
}
