package amp

import (
	"fmt"

	"github.com/gallop-ml/gallop/internal/float8"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var enterAutocast = native.NewFunc("autocast.enter")

// Autocast runs f with this goroutine's operators on that type of device in mixed precision, each
// in the dtype that PyTorch's autocast picks for it. Calls nest, and Float32 switches autocast off.
// The earlier mode is back when f returns or panics. Run the forward pass and the loss inside, and
// the backward pass outside.
//
// Weights are cast at each use, never cached, so f always sees their present values.
func Autocast(device torch.Device, precision Precision, f func()) {
	if err := precision.check(); err != nil {
		native.Fail("Autocast: %w", err)
	}
	native.InMode(enterAutocast, f, device, precision.DType())
}

// CheckSupport tries a small matrix product at that precision on the device, and says what is
// lacking if it fails. It draws no random numbers.
func CheckSupport(device torch.Device, precision Precision) error {
	if err := precision.check(); err != nil {
		return err
	}
	err := torch.Try(func() {
		torch.Scope(func() {
			x := torch.Ones([]int{16, 16}, device)
			Autocast(device, precision, func() {
				if precision == Float8 {
					float8.Linear(x, x, nil)
				} else {
					x.MatMul(x)
				}
			})
		})
	})
	if err == nil {
		return nil
	}
	advice := "choose another precision or device"
	if precision == Float8 && device.Type() == "cuda" {
		advice = "it needs a GPU of compute capability 8.9 or later; on an older one use bf16"
	}
	return fmt.Errorf("%v cannot compute in %v (%s): %w", device, precision, advice, err)
}
