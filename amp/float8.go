package amp

import (
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/float8"
	"github.com/gallop-ml/gallop/torch"
)

// ConvertToFloat8 makes every nn.Linear in model multiply in 8 bits while it runs under
// [Autocast] with Float8. Elsewhere the layers compute as before. Their weights and state dict do
// not change, and converting twice does no harm. To keep one layer out of it, call that layer
// inside an Autocast with BFloat16.
//
// A model with no Linear layer is an error, since nothing in it would run in 8 bits.
func ConvertToFloat8(model any) error {
	converted := false
	err := torch.Try(func() { converted = float8.Convert(model, true) })
	if err == nil && !converted {
		err = errors.New("it has no Linear layer, and no other kind runs in fp8: use bf16")
	}
	if err != nil {
		return fmt.Errorf("converting a %T to fp8: %w", model, err)
	}
	return nil
}
