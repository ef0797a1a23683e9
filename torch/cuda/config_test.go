package cuda_test

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/cuda"
)

func configured(t *testing.T, config cuda.Config, f func()) {
	restore, err := cuda.Configure(config)
	require.NoError(t, err)
	defer restore()
	f()
}

func switches() []any {
	exchange := native.NewFunc("cuda.exchange_switches")
	now := []any(exchange.Call(make([]bool, 4)).List(0))
	exchange.Call(now)
	return now
}

func TestConfigSetsTheSwitchesThatPyTorchHas(t *testing.T) {
	var defaults []any
	oracle.Run(t, "b = torch.backends", nil).Decode(
		"[b.cuda.matmul.allow_tf32, b.cudnn.allow_tf32, b.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()]", &defaults)
	for config, want := range map[cuda.Config][]any{
		{}:                          defaults,
		{TF32: cuda.TF32Everywhere}: {true, true, false, false},
		{TF32: cuda.TF32Nowhere}:    {false, false, false, false},
		{Benchmark: true}:           {false, true, true, false},
		{Deterministic: true}:       {false, true, false, true},
	} {
		configured(t, config, func() { assert.Equal(t, want, switches(), "%+v", config) })
		assert.Equal(t, defaults, switches(), "after %+v", config)
	}
	for want, config := range map[string]cuda.Config{
		"set only one":            {Benchmark: true, Deterministic: true},
		"TF32(3) is not a choice": {TF32: 3},
	} {
		_, err := cuda.Configure(config)
		assert.ErrorContains(t, err, want)
	}
}

func TestGPUTF32RoundsProductsOnlyWhenAskedTo(t *testing.T) {
	device := gpu.Need(t, 1)
	if name, err := cuda.Name(device); assert.NoError(t, err) && preAmpere.MatchString(name) {
		t.Skip("needs a GPU that has TF32")
	}
	x := torch.Randn([]int{512, 512}, torch.NewGenerator(torch.CPU, 1))
	exact := x.To(torch.Float64).Mm(x.To(torch.Float64))
	worstError := func(config cuda.Config) (worst float64) {
		configured(t, config, func() { worst = x.To(device).Mm(x.To(device)).To(torch.CPU).Sub(exact).Abs().Max().Item() })
		return worst
	}
	assert.Less(t, worstError(cuda.Config{}), 1e-3)
	assert.InDelta(t, 0.1, worstError(cuda.Config{TF32: cuda.TF32Everywhere}), 0.095)
}

var preAmpere = regexp.MustCompile(`\b(T4|V100|P100|GTX|RTX 20\d\d)`)

func TestGPUDeterministicRefusesAnOperatorThatIsNot(t *testing.T) {
	device := gpu.Need(t, 1)
	put := func() {
		aten.PutInPlace(torch.Zeros([]int{4}, device), torch.Zeros([]int{2}, torch.Int64, device), torch.Ones([]int{2}, device))
	}
	configured(t, cuda.Config{Deterministic: true}, func() { assert.ErrorContains(t, torch.Try(put), "deterministic implementation") })
	assert.NoError(t, torch.Try(put))
}
