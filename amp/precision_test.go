package amp_test

import (
	"encoding/json"
	"flag"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/torch"
)

func TestPrecisionSpellings(t *testing.T) {
	for _, c := range []struct {
		precision amp.Precision
		dtype     torch.DType
		names     []string
	}{
		{amp.Float32, torch.Float32, []string{"fp32", "no", "NO", "Float32"}},
		{amp.BFloat16, torch.BFloat16, []string{"bf16", "BFloat16", " BF16\n"}},
		{amp.Float16, torch.Float16, []string{"fp16", "float16", "Half"}},
		{amp.Float8, torch.Float8E4M3FN, []string{"fp8", "FLOAT8", "float8_e4m3fn"}},
	} {
		assert.Equal(t, c.dtype, c.precision.DType())
		text, err := json.Marshal(c.precision)
		require.NoError(t, err)
		assert.Equal(t, `"`+c.names[0]+`"`, string(text))
		for _, name := range c.names {
			fromFlag, fromText := amp.Precision(9), amp.Precision(9)
			require.NoError(t, flag.Value(&fromFlag).Set(name))
			require.NoError(t, fromText.UnmarshalText([]byte(name)))
			assert.Equal(t, []amp.Precision{c.precision, c.precision}, []amp.Precision{fromFlag, fromText})
		}
	}
}

func TestBadPrecisions(t *testing.T) {
	for _, name := range []string{"", "fp64", "16", "bf 16"} {
		p := amp.Float16
		require.ErrorContains(t, p.Set(name), "use fp32, bf16, fp16 or fp8")
		assert.Equal(t, amp.Float16, p)
	}
	bad := amp.Precision(9)
	_, marshalErr := bad.MarshalText()
	_, scalerErr := amp.NewGradScaler(torch.CPU, bad, amp.ScalerConfig{})
	for _, err := range []error{
		marshalErr, scalerErr, amp.CheckSupport(torch.CPU, bad), torch.Try(func() { amp.Autocast(torch.CPU, bad, func() {}) }),
	} {
		assert.ErrorContains(t, err, "Precision(9) is not a precision")
	}
}

func TestCheckSupport(t *testing.T) {
	random := torch.DefaultGenerator(torch.CPU).State()
	for p := range amp.Float8 + 1 {
		require.NoError(t, amp.CheckSupport(torch.CPU, p))
		require.ErrorContains(t, amp.CheckSupport(torch.CUDA(100), p), "cuda:100 cannot compute in "+p.String())
	}
	require.NoError(t, amp.CheckSupport(torch.Meta, amp.Float32))
	require.ErrorContains(t, amp.CheckSupport(torch.Meta, amp.BFloat16), "meta cannot compute in bf16")
	assert.Equal(t, random, torch.DefaultGenerator(torch.CPU).State())
}
