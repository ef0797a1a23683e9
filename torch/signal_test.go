package torch_test

import (
	"testing"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

func TestSTFTIsPyTorchsAndISTFTInvertsIt(t *testing.T) {
	x, hann := torch.Randn([]int{4096}), aten.HannWindow(512)
	py := oracle.Run(t, `
		centred = torch.view_as_real(torch.stft(x, 512, window=hann, return_complex=True))
		plain = torch.view_as_real(torch.stft(x, 512, window=hann, return_complex=True, center=False))`,
		oracle.Vars{"x": x, "hann": hann})
	window, asComplex := torch.Arg("window", hann), torch.Arg("return_complex", true)

	spectrum := x.STFT(512, window, asComplex)
	oracle.Equal(t, py.Tensor("centred"), aten.ViewAsReal(spectrum))
	oracle.Close(t, x, spectrum.ISTFT(512, window), 1e-5)
	oracle.Equal(t, py.Tensor("plain"), aten.ViewAsReal(x.STFT(512, window, asComplex, torch.Arg("center", false))))
}
