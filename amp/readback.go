package amp

import (
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// readback is a number that is being copied from a GPU, while the host goes on.
type readback struct {
	copy    *torch.Tensor // in pinned memory
	copied  cuda.Event
	updates int // since it was started
}

func startReadback(number *torch.Tensor) *readback {
	r := &readback{copy: number.To(torch.CPU, torch.Arg("non_blocking", true)).Keep()}
	r.copied = must(must(cuda.CurrentStream(number.Device())).Record())
	return r
}

func (r *readback) value() (value float32, arrived bool) {
	if !must(r.copied.Done()) {
		return 0, false
	}
	return float32(r.copy.Item()), true
}

func (r *readback) free() {
	if r != nil {
		r.copy.Free()
	}
}

// must is for calls whose error is a *torch.Error, inside a [torch.Try].
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
