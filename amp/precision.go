package amp

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/torch"
)

// Precision is the type that a model computes in. A pointer to one is a [flag.Value].
type Precision uint8

const (
	// Float32 is no mixed precision.
	Float32 Precision = iota
	// BFloat16 has float32's range, and so needs no gradient scaling.
	BFloat16
	// Float16 has more digits than BFloat16 but a narrow range, and needs a [GradScaler].
	Float16
	// Float8 is BFloat16, except in the layers that [ConvertToFloat8] changed.
	Float8
)

var precisions = [...]struct {
	dtype torch.DType
	names []string // the first is the one that is printed
}{
	Float32:  {torch.Float32, []string{"fp32", "float32", "no", "none", "off"}},
	BFloat16: {torch.BFloat16, []string{"bf16", "bfloat16"}},
	Float16:  {torch.Float16, []string{"fp16", "float16", "half"}},
	Float8:   {torch.Float8E4M3FN, []string{"fp8", "float8", "float8_e4m3fn"}},
}

// ParsePrecision reads, in any case: fp32, float32, no, none or off; bf16 or bfloat16; fp16,
// float16 or half; fp8, float8 or float8_e4m3fn.
func ParsePrecision(name string) (Precision, error) {
	for p, info := range precisions {
		if slices.Contains(info.names, strings.ToLower(strings.TrimSpace(name))) {
			return Precision(p), nil
		}
	}
	return Float32, fmt.Errorf("%q is not a precision: use fp32, bf16, fp16 or fp8", name)
}

func (p Precision) check() error {
	if int(p) >= len(precisions) {
		return fmt.Errorf("%v is not a precision: use amp.Float32, BFloat16, Float16 or Float8", p)
	}
	return nil
}

// String returns "fp32", "bf16", "fp16" or "fp8".
func (p Precision) String() string {
	if int(p) >= len(precisions) {
		return fmt.Sprintf("Precision(%d)", uint8(p))
	}
	return precisions[p].names[0]
}

// DType returns p's dtype, which for Float8 is [torch.Float8E4M3FN].
func (p Precision) DType() torch.DType {
	if p.check() != nil {
		return 0
	}
	return precisions[p].dtype
}

// Set reads what [ParsePrecision] does, and leaves p alone if that fails.
func (p *Precision) Set(name string) error {
	parsed, err := ParsePrecision(name)
	if err == nil {
		*p = parsed
	}
	return err
}

// MarshalText implements [encoding.TextMarshaler].
func (p Precision) MarshalText() ([]byte, error) { return []byte(p.String()), p.check() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (p *Precision) UnmarshalText(text []byte) error { return p.Set(string(text)) }
