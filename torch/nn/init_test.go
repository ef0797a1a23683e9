package nn_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestInitialisersMatchPyTorch(t *testing.T) {
	type (
		T = *torch.Tensor
		O = nn.Option
	)
	for call, initialise := range map[string]func(T, O){
		"constant_(w, 0.3)":                      func(w T, _ O) { nn.InitConstant(w, 0.3) },
		"uniform_(w, -1, 2, generator=g)":        func(w T, g O) { nn.InitUniform(w, -1, 2, g) },
		"normal_(w, 1, 0.02, generator=g)":       func(w T, g O) { nn.InitNormal(w, 1, 0.02, g) },
		"xavier_uniform_(w, generator=g)":        func(w T, g O) { nn.InitXavierUniform(w, g) },
		"xavier_normal_(w, 5/3, generator=g)":    func(w T, g O) { nn.InitXavierNormal(w, g, nn.WithGain(nn.Gain("tanh"))) },
		"kaiming_uniform_(w, generator=g)":       func(w T, g O) { nn.InitKaimingUniform(w, g) },
		"orthogonal_(w, generator=g)":            func(w T, g O) { nn.InitOrthogonal(w, g) },
		"orthogonal_(w, 0.7, generator=g)":       func(w T, g O) { nn.InitOrthogonal(w, g, nn.WithGain(0.7)) },
		"trunc_normal_(w, 0, 0.02, generator=g)": func(w T, g O) { nn.InitTruncatedNormal(w, 0, 0.02, -2, 2, g) },
		"trunc_normal_(w, 0.1, 1, -0.3, 0.9, g)": func(w T, g O) { nn.InitTruncatedNormal(w, 0.1, 1, -0.3, 0.9, g) },
		"trunc_normal_(w, 0, 1, 0, 1e999, g)":    func(w T, g O) { nn.InitTruncatedNormal(w, 0, 1, 0, math.Inf(1), g) },
		"trunc_normal_(w, 0.1, 0.7, 1, 3, g)":    func(w T, g O) { nn.InitTruncatedNormal(w, 0.1, 0.7, 1, 3, g) },
		"kaiming_normal_(w, 0.2, 'fan_out', generator=g)": func(w T, g O) {
			nn.InitKaimingNormal(w, g, nn.WithFanOut(true), nn.WithGain(nn.Gain("leaky_relu", nn.WithNegativeSlope(0.2))))
		},
	} {
		if strings.HasPrefix(call, "trunc_normal_") && !oracle.IsPinned(t) { // 2.10 draws it another way
			t.Run(call, func(t *testing.T) {
				const draws = 100_000
				py := oracle.Run(t, "g = torch.manual_seed(3); w = torch.empty(n); nn.init."+call, oracle.Vars{"n": draws})
				want, got := py.Tensor("w"), torch.Empty([]int{draws})
				initialise(got, nn.WithGenerator(torch.NewGenerator(torch.CPU, 4)))
				sorted := func(x T) T { return torch.FromSlice(slices.Sorted(slices.Values(torch.ToSlice[float32](x)))) }
				assert.Less(t, sorted(got).Sub(sorted(want)).Abs().Mean().Item(), 0.02*want.Std().Item())
			})
			continue
		}
		for _, c := range []struct {
			shape []int
			dtype torch.DType
			own   bool // whether it has a generator of its own
		}{{[]int{9, 5}, torch.Float32, false}, {[]int{4, 3, 2, 3}, torch.Float64, true}, {[]int{0, 3}, torch.Float32, false}} {
			t.Run(fmt.Sprint(call, c), func(t *testing.T) {
				py := oracle.Run(t, `
					torch.manual_seed(3)
					g = torch.Generator().manual_seed(4) if own else None
					w = nn.Parameter(torch.empty(shape, dtype=dtype))
					if w.numel(): nn.init.`+call, oracle.Vars{"shape": c.shape, "dtype": c.dtype, "own": c.own})
				torch.ManualSeed(3)
				var g nn.Option
				if c.own {
					g = nn.WithGenerator(torch.NewGenerator(torch.CPU, 4))
				}
				w := nn.NewParameter(torch.Empty(c.shape, c.dtype))
				initialise(w, g)
				oracle.Equal(t, py.Tensor("w"), w)
				oracle.Equal(t, py.Tensor("torch.get_rng_state()"), generatorState())
				assert.True(t, w.IsLeaf() && w.RequiresGrad())
				requireNoLeak(t, func() { initialise(w, g) })
			})
		}
	}
}

func TestGainsMatchPyTorch(t *testing.T) {
	py := oracle.Run(t, "", nil)
	for _, name := range []string{"linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu"} {
		var want float64
		py.Decode("nn.init.calculate_gain('"+name+"')", &want)
		assert.Equal(t, want, nn.Gain(name), name)
	}
}
