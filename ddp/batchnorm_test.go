package ddp_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestSyncBatchNorm(t *testing.T) {
	runScenarios(t, 2, plainOnly, []scenario{
		{"1, 2, 3 and 10", func(r *rank) { knownNumbers(r, 3) }},
		{"4 samples and none", func(r *rank) { knownNumbers(r, 4) }},
		{"equals one process", equalsOneProcess},
		{"threads do not change the bits", threadedBatchNorm},
		{"one exchange each way", func(r *rank) {
			model := newNormalised()
			r.start(ddp.Config{})
			r.prepare(model)
			var loss *torch.Tensor
			require.Equal(r, 1, r.exchanges(func() { loss = lossOf(model, r.Rank()) }))
			require.Equal(r, 2, r.exchanges(func() { r.backward(loss) }), "the other is for the gradients")
			r.sameOnAllRanks(nn.Buffers(model))
		}},
		{"rank 0 alone evaluates", func(r *rank) {
			model := newNormalised()
			r.start(ddp.Config{})
			r.prepare(model)
			r.backward(lossOf(model, r.Rank()))
			if r.Rank() == 0 {
				nn.Eval(model)
				require.Zero(r, r.exchanges(func() { torch.NoGrad(func() { lossOf(model) }) }))
				nn.Train(model)
			}
			r.backward(lossOf(model, r.Rank()))
		}},
		{"a clone is local", func(r *rank) {
			model := newNormalised()
			r.start(ddp.Config{})
			r.prepare(model)
			if r.Rank() == 0 {
				clone := nn.Clone(model)
				require.Zero(r, r.exchanges(func() { lossOf(clone).Backward() }))
			}
			require.Equal(r, 1, r.exchanges(func() { lossOf(model, r.Rank()) }))
		}},
		{"inside other wrappers and recomputation", func(r *rank) {
			plain := newNormalised()
			wrapped := nn.Clone(plain)
			calls := 0
			nn.OnForward(wrapped, "1", func(string, *torch.Tensor, *torch.Tensor) { calls++ })
			nn.Recompute(wrapped, "")
			r.start(ddp.Config{})
			for _, model := range []*nn.Sequential{plain, wrapped} {
				r.prepare(model)
				r.backward(lossOf(model, r.Rank()))
			}
			require.Equal(r, 2, calls)
			oracle.EqualDicts(r, nn.StateDict(plain), nn.StateDict(wrapped))
			for i, p := range nn.Parameters(wrapped) {
				oracle.Equal(r, nn.Parameters(plain)[i].Tensor.Grad(), p.Tensor.Grad(), p.Name)
			}
		}},
		{"heads that differ between ranks", func(r *rank) {
			model := &struct {
				Body *nn.Sequential
				Head *nn.Linear
			}{newNormalised(), nn.NewLinear(4, 4)}
			r.start(ddp.Config{FindUnused: true, BucketBytes: 16})
			r.prepare(model)
			r.backward(lossOf([]nn.Layer{nn.NewSequential(model.Head, model.Body), model.Body}[r.Rank()]))
			r.sameOnAllRanks([]torch.NamedTensor{{Tensor: model.Head.Weight.Grad()}})
		}},
		{"a rank has no batch", func(r *rank) { unequalWindows(r, 0) }},
		{"a rank has a shorter window", func(r *rank) { unequalWindows(r, 1) }},
		{"a gradient of zeros that has no memory", func(r *rank) {
			layer, x := nn.NewBatchNorm(4), batch(r.Rank()).SetRequiresGrad(true)
			r.start(ddp.Config{})
			r.prepare(layer)
			r.backward(aten.Sgn(layer.Forward(x)).Sum())
			require.Zero(r, x.Grad().Abs().Sum().Item())
		}},
		{"bad input", badBatchNormInput},
		{"a cancelled run ends the wait in Forward", func(r *rank) {
			model := newNormalised()
			r.start(ddp.Config{})
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			require.NoError(r, r.strategy.PrepareModel(ctx, model))
			r.meet()
			if r.Rank() == 0 {
				x := batch()
				time.AfterFunc(time.Second, cancel)
				require.ErrorIs(r, torch.Try(func() { model.Forward(x) }), context.Canceled)
			}
		}},
	})
}

func newNormalised() *nn.Sequential {
	return nn.NewSequential(nn.NewLinear(4, 4), nn.NewBatchNorm(4), nn.NewLinear(4, 4))
}

// rowsOf gives rank 0 the first rows, and rank 1 the rest.
func rowsOf(r *rank, x *torch.Tensor, first int) *torch.Tensor {
	return x.SplitWithSizes([]int{first, x.Size(0) - first}, 0)[r.Rank()]
}

// compareBatchNorm runs a synchronised layer on each rank's rows, and a plain one on all of them in
// double precision. It returns the first.
func compareBatchNorm(r *rank, x *torch.Tensor, first int, tolerance float64, options ...nn.Option) (*nn.BatchNorm, *torch.Tensor) {
	layer, alone := twins(func() *nn.BatchNorm {
		b := nn.NewBatchNorm(x.Size(1), options...)
		for _, p := range nn.Parameters(b) {
			p.Tensor.Detach().UniformInPlace(0.5, 2)
		}
		return b
	})
	nn.To(layer, x.Device())
	nn.To(alone, x.Device(), torch.Float64)
	r.start(ddp.Config{})
	require.NoError(r, r.strategy.PrepareModel(r.Context(), layer))
	seed := torch.Randn(x.Shape()).To(x.Device(), x.DType())

	whole := x.To(torch.Float64).Clone().SetRequiresGrad(true)
	want := alone.Forward(whole)
	want.Mul(seed).Sum().Backward()
	mine := rowsOf(r, x, first).Detach().SetRequiresGrad(true)
	got := layer.Forward(mine)
	require.Equal(r, x.DType(), got.DType())
	r.backward(got.Mul(rowsOf(r, seed, first)).Sum())

	near := func(want, got *torch.Tensor, what string) {
		oracle.Close(r, want.To(torch.Float64), got.To(torch.Float64), tolerance, "%s, for %v%v", what, x.DType(), x.Shape())
	}
	near(rowsOf(r, want, first), got, "the output")
	near(rowsOf(r, whole.Grad(), first), mine.Grad(), "the input's gradient")
	for i, p := range nn.Parameters(layer) {
		near(nn.Parameters(alone)[i].Tensor.Grad().DivScalar(2), p.Tensor.Grad(), p.Name+"'s gradient")
	}
	for i, b := range nn.Buffers(layer) {
		near(nn.Buffers(alone)[i].Tensor, b.Tensor, b.Name)
	}
	r.sameOnAllRanks(nn.Buffers(layer))
	return layer, got
}

func knownNumbers(r *rank, first int) {
	x := torch.FromSlice([]float32{1, 2, 3, 10}, 4, 1)
	compareBatchNorm(r, x, first, 1e-6)
	layer, got := compareBatchNorm(r, x, first, 1e-6, nn.WithAffine(false))
	oracle.Close(r, rowsOf(r, x, first).SubScalar(4).Div(torch.FromScalar[float32](12.5).Sqrt()), got, 1e-6)
	require.InDelta(r, 0.4, layer.RunningMean.Item(), 1e-6)
	require.InDelta(r, 2.5667, layer.RunningVar.Item(), 1e-4)
}

func equalsOneProcess(r *rank) {
	randn := func(shape ...int) *torch.Tensor { return torch.Randn(shape, torch.NewGenerator(torch.CPU, 5)) }
	for _, c := range []struct {
		x         *torch.Tensor
		tolerance float64
		options   []nn.Option
	}{
		{randn(8, 11), 1e-5, nil},
		{randn(900, 19), 1e-4, nil},
		{randn(8, 3, 21), 1e-5, []nn.Option{nn.WithCumulativeAverage()}},
		{randn(8, 3, 5, 5), 1e-5, []nn.Option{nn.WithBias(false), nn.WithEps(0.1), nn.WithMomentum(0.5)}},
		{randn(8, 3, 1, 1), 1e-5, []nn.Option{nn.WithTrackRunningStats(false)}},
		{randn(8, 1, 4, 4).To(torch.ChannelsLast), 1e-5, nil},
		{randn(8, 10, 3, 3).To(torch.ChannelsLast), 1e-5, nil},
		{randn(8, 2, 3, 3, 3).To(torch.ChannelsLast3D), 1e-5, nil},
		{randn(8, 6, 5).Transpose(1, 2), 1e-5, nil},
		{randn(8, 1, 5).Expand(8, 3, 5), 1e-5, nil},
		{randn(8, 3, 9).To(torch.Float64), 1e-6, nil},
		{randn(8, 3, 9).To(torch.BFloat16), 2e-2, nil},
		{randn(8, 9, 2, 2).To(torch.Float16, torch.ChannelsLast), 2e-3, nil},
		{randn(8, 3, 50).AddScalar(1000), 2e-3, nil}, // a sum of squares in float32 would be far off
	} {
		compareBatchNorm(r, c.x, 3, c.tolerance, c.options...)
	}
}

func threadedBatchNorm(r *rank) {
	for _, format := range []torch.MemoryFormat{torch.ContiguousFormat, torch.ChannelsLast} {
		x := torch.Randn([]int{16, 12, 20, 20}, torch.NewGenerator(torch.CPU, 5)).To(format)
		_, serial := compareBatchNorm(r, x, 7, 1e-3)
		torch.WithThreads(3, func() {
			_, threaded := compareBatchNorm(r, x, 7, 1e-3)
			oracle.Equal(r, serial, threaded, fmt.Sprint(format))
		})
	}
}

// Rank 0 has two batches.
func unequalWindows(r *rank, others int) {
	model := newNormalised()
	r.start(ddp.Config{})
	r.prepare(model)
	batches := []int{2, others}[r.Rank()]
	var err error
	for k := 0; k < max(batches, 1) && err == nil; k++ {
		var loss *torch.Tensor
		if k < batches {
			err = torch.Try(func() { loss = lossOf(model, k) })
		}
		if err == nil {
			err = r.strategy.Backward(r.Context(), loss, k >= batches-1)
		}
	}
	require.ErrorIs(r, err, dist.ErrMismatch)
	require.ErrorContains(r, err, "give them equal windows")
}

func badBatchNormInput(r *rank) {
	layer := nn.NewBatchNorm(4)
	r.start(ddp.Config{})
	r.prepare(layer)
	for _, c := range []struct {
		want string
		run  func()
	}{
		{"more than 1 value a channel", func() { layer.Forward(torch.Ones([]int{r.Rank(), 4})) }},
		{"floating-point", func() { layer.Forward(torch.Ones([]int{3, 4}, torch.Int64)) }},
		{"does not run on meta", func() { layer.Forward(torch.Ones([]int{3, 4}, torch.Meta)) }},
		{"no second derivative", func() {
			x := batch().SetRequiresGrad(true)
			torch.Grad([]*torch.Tensor{layer.Forward(x).Sum()}, []*torch.Tensor{x}, torch.CreateGraph())
		}},
		{"but the layer has [2]", func() {
			layer.RunningVar = torch.Ones([]int{2})
			layer.Forward(batch())
		}},
	} {
		require.ErrorContains(r, torch.Try(c.run), c.want)
	}
}
