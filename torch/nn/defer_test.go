package nn_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

type everything struct {
	Layers      []any
	Own         []*torch.Tensor
	Frequencies *torch.Tensor `nn:",buffer,nonpersistent"`
}

// newEverything makes tensors in each way that a constructor may, in sizes that are and are not multiples of 16.
func newEverything(dtype torch.DType, device torch.Device) *everything {
	in := []nn.Option{nn.WithDType(dtype), nn.WithDevice(device)}
	empty := func(shape ...int) *torch.Tensor { return nn.NewParameter(torch.Empty(shape, dtype, device)) }
	m := &everything{Layers: []any{
		nn.NewLinear(64, 96, in...), nn.NewLinear(67, 53, in...), nn.NewEmbedding(301, 23, append(in, nn.WithPaddingIndex(7))...),
		nn.NewConv2d(16, 24, 3, in...), nn.NewLayerNorm(4099, in...), nn.NewLSTM(40, 50, in...),
		nn.NewTransformerEncoder(nn.NewTransformerEncoderLayer(64, 4, in...), 2, nil),
	}}
	for _, fill := range []func(*torch.Tensor){
		func(t *torch.Tensor) { nn.InitNormal(t, 1, 0.02) },
		func(t *torch.Tensor) { nn.InitKaimingUniform(t); nn.InitXavierNormal(t) },
		func(t *torch.Tensor) { nn.InitTruncatedNormal(t, 0, 1, -2, 2) },
		func(t *torch.Tensor) { nn.InitNormal(t, 0, 1, nn.WithGenerator(torch.NewGenerator(device, 5))) },
		func(t *torch.Tensor) { nn.InitUniform(t, 0, 1); t.Detach().MulScalarInPlace(3).AddScalarInPlace(1) },
		func(t *torch.Tensor) { nn.InitConstant(t, 2); nn.InitNormal(t.Detach().Narrow(1, 3, 20), 0, 1) },
		func(t *torch.Tensor) {
			nn.InitConstant(t, 2)
			nn.InitNormal(t.Detach().Select(0, 1).Narrow(0, 0, 5), 0, 1)
		},
		func(t *torch.Tensor) { t.Detach().CopyInPlace(m.Own[0].Detach()); nn.InitConstant(m.Own[0], 9) },
	} {
		t := empty(71, 73)
		fill(t)
		m.Own = append(m.Own, t)
	}
	m.Own = append(m.Own,
		nn.NewParameter(torch.Randn([]int{64, 64}, dtype, device)), nn.NewParameter(torch.Rand([]int{64, 65}, dtype, device).MulScalar(0.02)),
		nn.NewParameter(torch.Zeros([]int{5000}, dtype, device)))
	m.Frequencies = nn.NewBuffer(torch.Ones([]int{5000}, device).CumSum(0).Log().Exp())
	return m
}

func requireAnOrdinaryBuild(t *testing.T, dtype torch.DType, device torch.Device) {
	build := func() *everything { return newEverything(dtype, device) }
	rng.Seed(3)
	want, wantState := build(), rng.Capture()
	rng.Seed(3)
	got := nn.Defer(build)
	require.True(t, wantState == rng.Capture(), "the generators end elsewhere")

	rng.Seed(4) // and the tensors are read last to first
	wanted, made := nn.Parameters(want), nn.Parameters(got)
	for i := len(made) - 1; i >= 0; i-- {
		oracle.Equal(t, wanted[i].Tensor, made[i].Tensor, made[i].Name)
	}
	oracle.Equal(t, want.Frequencies, got.Frequencies)
}

func TestADeferredModelHasTheValuesOfAnOrdinaryOne(t *testing.T) {
	for _, dtype := range []torch.DType{torch.Float32, torch.Float64, torch.BFloat16, torch.Float16} {
		t.Run(fmt.Sprint(dtype), func(t *testing.T) { requireAnOrdinaryBuild(t, dtype, torch.CPU) })
	}
}

func TestGPUADeferredModelHasTheValuesOfAnOrdinaryOne(t *testing.T) {
	requireAnOrdinaryBuild(t, torch.Float32, gpu.Need(t, 1))
}

func newWide() *nn.Sequential {
	return nn.NewSequential(nn.NewLinear(1024, 1024), nn.NewReLU(), nn.NewLinear(1024, 1024))
}

func TestADeferredModelTakesMemoryOnlyWhenItIsUsed(t *testing.T) {
	native.Collect()
	before := torch.LiveBytes()
	grown := func() int64 { return (torch.LiveBytes() - before) >> 20 }
	model := nn.Defer(newWide)
	nn.Freeze(model)
	nn.Unfreeze(model)
	assert.Contains(t, nn.Summary(model), "weight [1024 1024]")
	assert.Zero(t, grown())

	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() { torch.Scope(func() { nn.Parameters(model)[0].Tensor.Sum() }) })
	}
	readers.Wait()
	assert.EqualValues(t, 4, grown())
	nn.Materialize(model)
	assert.EqualValues(t, 8, grown())

	model.Forward(torch.Ones([]int{1, 1024})).Sum().Backward()
	assert.NotNil(t, nn.Parameters(model)[0].Tensor.Grad())
}

func TestWeightsThatAreLoadedAreNeverDrawn(t *testing.T) {
	dict := nn.StateDict(newWide())
	model := nn.Defer(newWide)
	draws := func(f func()) bool {
		var trace strings.Builder
		require.NoError(t, torch.Profile(&trace, f))
		return strings.Contains(trace.String(), "aten::uniform_")
	}
	delete(dict, "2.weight")
	assert.False(t, draws(func() { require.NoError(t, nn.LoadStateDict(model, dict, nn.WithLenient(nil))) }))
	oracle.Equal(t, dict["0.weight"], nn.StateDict(model)["0.weight"])
	assert.True(t, draws(func() { nn.Materialize(model) }), "the one that was not loaded")
}

func TestABadInitialiserFailsInTheConstructor(t *testing.T) {
	err := torch.Try(func() {
		nn.Defer(func() *torch.Tensor { return torch.Empty([]int{64, 64}).UniformInPlace(1, 0) })
	})
	assert.ErrorContains(t, err, "uniform_ expects")
}
