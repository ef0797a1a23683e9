package dist_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

// TestConformance runs one suite on every backend and size.
func TestConformance(t *testing.T) {
	for _, backend := range []struct {
		name      string
		config    dist.Config
		transport string
	}{
		{"memory", dist.Config{}, "shared memory"},
		{"gloo", dist.Config{Backend: dist.Gloo}, "gloo"},
		{"pytorch", dist.Config{Backend: dist.Gloo, NoChecks: true}, "gloo"},
	} {
		for size := 1; size <= 4; size++ {
			t.Run(fmt.Sprint(backend.name, size), func(t *testing.T) {
				ranks.Run(t, size, func(t *testing.T) {
					g := join(t, backend.config)
					if size > 1 {
						assert.Equal(t, backend.transport, g.Transport())
					}
					suite{g, torch.CPU, !backend.config.NoChecks}.run(t)
				})
			})
		}
	}
}

func TestGPUConformance(t *testing.T) {
	for _, backend := range []dist.Backend{dist.Auto, dist.NCCL, dist.Gloo} {
		for size := 1; size <= 4; size++ {
			t.Run(fmt.Sprint(backend, size), func(t *testing.T) {
				// On gloo, ranks can share a GPU.
				if gpus := cuda.DeviceCount(); gpus == 0 || gpus < size && backend != dist.Gloo {
					t.Skip("needs more GPUs")
				}
				ranks.Run(t, size, func(t *testing.T) {
					device := torch.CUDA(ranks.Rank() % cuda.DeviceCount())
					suite{join(t, dist.Config{Backend: backend, Device: device}), device, true}.run(t)
				})
			})
		}
	}
}

func join(t *testing.T, config dist.Config) *dist.Group {
	t.Helper()
	g, err := dist.Init(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { g.Close() })
	return g
}

type suite struct {
	*dist.Group
	device torch.Device
	uneven bool // whether ranks may bring different shapes
}

func (s suite) run(t *testing.T) {
	assert.Equal(t, ranks.Rank(), s.Rank())
	assert.Equal(t, []int{s.Rank(), s.Size()}, []int{s.LocalRank(), s.LocalSize()})
	live := torch.LiveTensors()
	for _, test := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"reductions", s.reductions}, {"movement", s.movement}, {"uneven", s.unevenShapes},
		{"views", s.views}, {"sparse", s.sparse}, {"transfers", s.transfers}, {"async", s.async},
		{"values", s.values}, {"subgroups", s.subgroups}, {"arguments", s.arguments},
	} {
		if !t.Run(test.name, func(t *testing.T) { torch.Scope(func() { test.run(t) }) }) {
			return // the ranks are out of step
		}
	}
	assert.LessOrEqual(t, torch.LiveTensors(), live)
	require.NoError(t, s.Barrier(t.Context()))
}

// of returns what a rank brings: whole numbers so small that every dtype reduces them exactly.
func (s suite) of(rank int, dtype torch.DType, shape ...int) *torch.Tensor {
	n := 1
	for _, size := range shape {
		n *= size
	}
	base := torch.Arange(n).MulScalar(rank + 1).AddScalar(rank).RemainderScalar(1009).RemainderScalar(4)
	return base.Reshape(shape...).To(dtype, s.device)
}

func (s suite) each(f func(rank int) *torch.Tensor) []*torch.Tensor {
	all := make([]*torch.Tensor, s.Size())
	for rank := range all {
		all[rank] = f(rank)
	}
	return all
}

func (s suite) reduced(op dist.Op, dtype torch.DType, shape ...int) *torch.Tensor {
	step := map[dist.Op]func(a, b *torch.Tensor, _ ...torch.Option) *torch.Tensor{
		dist.Sum: (*torch.Tensor).Add, dist.Average: (*torch.Tensor).Add, dist.Product: (*torch.Tensor).Mul,
		dist.Min: (*torch.Tensor).Minimum, dist.Max: (*torch.Tensor).Maximum,
	}[op]
	result := s.of(0, dtype, shape...)
	for rank := 1; rank < s.Size(); rank++ {
		result = step(result, s.of(rank, dtype, shape...))
	}
	if op != dist.Average {
		return result
	}
	if dtype.IsComplex() { // each part is divided by itself
		return result.Reshape(-1).ViewDType(torch.Float32).DivScalar(s.Size()).ViewDType(dtype).Reshape(shape...)
	}
	return result.DivScalar(s.Size())
}

// same requires equal dtypes, devices, shapes and bits.
func same(t *testing.T, want, got *torch.Tensor, about ...any) {
	t.Helper()
	require.Equal(t, []any{want.DType(), want.Device(), want.Shape()}, []any{got.DType(), got.Device(), got.Shape()}, about)
	if want.Numel() > 0 {
		bits := func(x *torch.Tensor) *torch.Tensor { return x.Contiguous().Reshape(-1).ViewDType(torch.Uint8) }
		require.True(t, bits(want).Equal(bits(got)), "%v: want %v, got %v", about, want, got)
	}
}

func sameLists(t *testing.T, want, got []*torch.Tensor, about ...any) {
	t.Helper()
	require.Len(t, got, len(want), about)
	for i := range want {
		same(t, want[i], got[i], append(about, "item", i)...)
	}
}

// shapes has a scalar, nothing, and lengths around those at which shared memory changes its method.
var shapes = [][]int{{}, {0}, {3, 5}, {8193}, {1 << 16}, {1<<17 + 37}}

func (s suite) reductions(t *testing.T) {
	type row struct {
		op    dist.Op
		dtype torch.DType
		shape []int
	}
	rows := []row{{dist.Sum, torch.Complex64, []int{5}}, {dist.Average, torch.Complex64, []int{5}}}
	for _, shape := range shapes {
		rows = append(rows, row{dist.Sum, torch.Float32, shape})
	}
	for _, dtype := range []torch.DType{
		torch.Float32, torch.Float64, torch.Float16, torch.BFloat16,
		torch.Bool, torch.Uint8, torch.Int8, torch.Int32, torch.Int64,
	} {
		for _, op := range []dist.Op{dist.Sum, dist.Average, dist.Min, dist.Max, dist.Product} {
			if op != dist.Average || dtype.IsFloatingPoint() {
				rows = append(rows, row{op, dtype, []int{67}})
			}
		}
	}
	for i, r := range rows {
		mine := func() *torch.Tensor { return s.of(s.Rank(), r.dtype, r.shape...) }
		want, x := s.reduced(r.op, r.dtype, r.shape...), mine()
		require.NoError(t, s.AllReduce(t.Context(), x, r.op))
		same(t, want, x, "AllReduce", r)

		root, x := i%s.Size(), mine()
		require.NoError(t, s.Reduce(t.Context(), x, r.op, root))
		if s.Rank() != root {
			want = mine()
		}
		same(t, want, x, "Reduce", r)

		shape := append([]int{s.Size()}, r.shape...)
		whole := s.of(s.Rank(), r.dtype, shape...)
		require.NoError(t, s.ReduceScatter(t.Context(), x, whole, r.op))
		same(t, s.reduced(r.op, r.dtype, shape...).Select(0, s.Rank()), x, "ReduceScatter", r)
		same(t, s.of(s.Rank(), r.dtype, shape...), whole, "ReduceScatter's input", r)
	}

	n := float64(s.Size())
	values := []float64{float64(s.Rank()), 0.5}
	require.NoError(t, s.AllReduceFloats(t.Context(), values, dist.Sum))
	assert.Equal(t, []float64{n * (n - 1) / 2, n / 2}, values)
	require.NoError(t, s.AllReduceFloats(t.Context(), nil, dist.Max))
}

func (s suite) movement(t *testing.T) {
	ctx, me := t.Context(), s.Rank()
	dtypes := []torch.DType{torch.Float32, torch.Int16, torch.Bool, torch.Complex128, torch.Float8E4M3FN, torch.BFloat16}
	for i, shape := range shapes {
		dtype, root := dtypes[i], i%s.Size()
		of := func(rank int) *torch.Tensor { return s.of(rank, dtype, shape...) }
		all := s.each(of)

		x := of(me)
		require.NoError(t, s.Broadcast(ctx, x, root))
		same(t, all[root], x, "Broadcast", shape)

		got, err := s.AllGather(ctx, of(me))
		require.NoError(t, err)
		sameLists(t, all, got, "AllGather", shape)

		whole := torch.Empty(append([]int{s.Size()}, shape...), dtype, s.device)
		require.NoError(t, s.AllGatherInto(ctx, whole, of(me)))
		sameLists(t, all, whole.Unbind(0), "AllGatherInto", shape)

		got, err = s.Gather(ctx, of(me), root)
		require.NoError(t, err)
		var parts []*torch.Tensor
		if me == root {
			parts = all
		}
		sameLists(t, parts, got, "Gather", shape)

		x = of(me + 1)
		require.NoError(t, s.Scatter(ctx, x, parts, root))
		same(t, all[me], x, "Scatter", shape)

		got, err = s.AllToAll(ctx, s.each(func(to int) *torch.Tensor { return of(5*me + to).Unsqueeze(0) }))
		require.NoError(t, err)
		sameLists(t, s.each(func(from int) *torch.Tensor { return of(5*from + me).Unsqueeze(0) }), got, "AllToAll", shape)
	}
}

func (s suite) unevenShapes(t *testing.T) {
	if !s.uneven {
		return
	}
	of := func(rank int) *torch.Tensor {
		return s.of(rank, torch.Float64, [][]int{{2, 3}, {0}, {40000}, {}}[rank]...)
	}
	got, err := s.AllGather(t.Context(), of(s.Rank()))
	require.NoError(t, err)
	sameLists(t, s.each(of), got, "AllGather")

	got, err = s.Gather(t.Context(), of(s.Rank()), 0)
	require.NoError(t, err)
	if s.Rank() == 0 {
		sameLists(t, s.each(of), got, "Gather")
	}

	part := func(from, to int) *torch.Tensor { return s.of(5*from+to, torch.Int32, (from+2*to)%4, 3) }
	got, err = s.AllToAll(t.Context(), s.each(func(to int) *torch.Tensor { return part(s.Rank(), to) }))
	require.NoError(t, err)
	sameLists(t, s.each(func(from int) *torch.Tensor { return part(from, s.Rank()) }), got, "AllToAll")
}

func (s suite) views(t *testing.T) {
	ctx, me := t.Context(), s.Rank()
	base := s.of(me, torch.Float32, 4, 6)
	require.NoError(t, s.AllReduce(ctx, base.Narrow(1, 1, 2).T(), dist.Sum))
	want := s.of(me, torch.Float32, 4, 6)
	want.Narrow(1, 1, 2).CopyInPlace(s.reduced(dist.Sum, torch.Float32, 4, 6).Narrow(1, 1, 2))
	same(t, want, base, "a strided view")

	parameter := s.of(me, torch.Float32, 4, 6).T().Detach().SetRequiresGrad(true)
	require.NoError(t, s.Broadcast(ctx, parameter, 0))
	require.NoError(t, s.AllReduce(ctx, parameter, dist.Average))
	same(t, s.of(0, torch.Float32, 4, 6).T(), parameter.Detach(), "a parameter")
	assert.True(t, parameter.IsLeaf())

	// As a sharded optimizer does it: each rank's part lies inside the whole.
	whole := s.of(me, torch.Float32, s.Size(), 70001)
	require.NoError(t, s.ReduceScatter(ctx, whole.Select(0, me), whole, dist.Sum))
	require.NoError(t, s.AllGatherInto(ctx, whole, whole.Select(0, me)))
	same(t, s.reduced(dist.Sum, torch.Float32, s.Size(), 70001), whole, "in place")
}

func (s suite) sparse(t *testing.T) {
	x := torch.Call("aten::to_sparse", s.of(s.Rank(), torch.Float32, 5, 3))[0].(*torch.Tensor)
	require.NoError(t, s.AllReduce(t.Context(), x, dist.Sum))
	same(t, s.reduced(dist.Sum, torch.Float32, 5, 3), x.ToDense())
}

func (s suite) transfers(t *testing.T) {
	if s.Size() == 1 {
		return
	}
	ctx, me := t.Context(), s.Rank()
	next, previous := (me+1)%s.Size(), (me+s.Size()-1)%s.Size()
	for _, shape := range shapes { // round a ring, rank 0 first
		x := torch.Empty(shape, torch.Int64, s.device)
		if me == 0 {
			require.NoError(t, s.Send(ctx, s.of(me, torch.Int64, shape...), next))
		}
		require.NoError(t, s.Recv(ctx, x, previous))
		if me != 0 {
			require.NoError(t, s.Send(ctx, s.of(me, torch.Int64, shape...), next))
		}
		same(t, s.of(previous, torch.Int64, shape...), x, shape)
	}
	if s.device != torch.CPU {
		return // NCCL runs a rank's transfers one after another, so what follows would deadlock
	}
	inbox := torch.Empty([]int{7, 3}, torch.Float32).Unbind(1)
	var works []*dist.Work
	for _, x := range inbox {
		works = append(works, s.RecvAsync(ctx, x, previous))
	}
	works = append(works, s.SendAsync(ctx, s.of(me, torch.Float32, 7), next))
	require.NoError(t, s.Send(ctx, s.of(me+1, torch.Float32, 7), next))
	require.NoError(t, s.Send(ctx, s.of(me+2, torch.Float32, 7), next))
	for _, w := range slices.Backward(works) {
		wait(t, w)
	}
	for i, x := range inbox {
		same(t, s.of(previous+i, torch.Float32, 7), x, "message", i)
	}
}

func wait(t *testing.T, w *dist.Work) []*torch.Tensor {
	t.Helper()
	result, err := w.Wait(t.Context())
	require.NoError(t, err)
	assert.True(t, w.Done())
	return result
}

func (s suite) async(t *testing.T) {
	ctx, me := t.Context(), s.Rank()
	of := func(rank int) *torch.Tensor { return s.of(rank, torch.Float32, s.Size(), 9) }
	all, sum := s.each(of), s.reduced(dist.Sum, torch.Float32, s.Size(), 9)
	summed, reduced, copied, scattered, dropped, mixed := of(me), of(me), of(me), of(me+1), of(me), of(me)
	part, whole := of(me).Select(0, 0), torch.Stack(all, 0).ZerosLike()
	works := []*dist.Work{
		s.AllGatherAsync(ctx, of(me)), s.GatherAsync(ctx, of(me), 0), s.AllToAllAsync(ctx, all),
		s.AllReduceAsync(ctx, summed, dist.Sum), s.ReduceAsync(ctx, reduced, dist.Sum, 0),
		s.BroadcastAsync(ctx, copied, 0), s.ScatterAsync(ctx, scattered, all, 0),
		s.ReduceScatterAsync(ctx, part, of(me), dist.Sum), s.AllGatherIntoAsync(ctx, whole, of(me)),
		s.AllReduceAsync(ctx, dropped, dist.Sum), s.BarrierAsync(ctx),
	}
	dropped.Free()
	if me == 0 { // the two forms match each other, and keep their order
		require.NoError(t, s.AllReduce(ctx, mixed, dist.Sum))
	} else {
		wait(t, s.AllReduceAsync(ctx, mixed, dist.Sum))
	}
	for _, w := range slices.Backward(works[3:]) {
		assert.Nil(t, wait(t, w))
	}
	sameLists(t, all, wait(t, works[0]), "AllGather")
	sameLists(t, s.each(func(int) *torch.Tensor { return all[me] }), wait(t, works[2]), "AllToAll")
	sameLists(t, []*torch.Tensor{sum, sum, all[0], all[me], sum.Select(0, me), torch.Stack(all, 0)},
		[]*torch.Tensor{summed, mixed, copied, scattered, part, whole})
	if me == 0 {
		sameLists(t, all, wait(t, works[1]), "Gather")
		same(t, sum, reduced)
	} else {
		assert.Nil(t, wait(t, works[1]))
	}
}

func (s suite) values(t *testing.T) {
	type report struct {
		Rank    int
		Metrics map[string]float64
		Log     []byte
	}
	of := func(rank int) report {
		return report{rank, map[string]float64{"loss": math.Inf(rank - 1)}, slices.Repeat([]byte{byte(rank), 0, 255}, 1+rank*100_000)}
	}
	ctx, last := t.Context(), s.Size()-1
	got, err := dist.BroadcastValue(ctx, s.Group, of(s.Rank()), last)
	require.NoError(t, err)
	assert.Equal(t, of(last), got)

	all, err := dist.AllGatherValues(ctx, s.Group, of(s.Rank()))
	require.NoError(t, err)
	require.Len(t, all, s.Size())
	for rank := range all {
		assert.Equal(t, of(rank), all[rank])
	}

	none, err := dist.BroadcastValue[*report](ctx, s.Group, nil, 0)
	require.NoError(t, err)
	assert.Nil(t, none)
	nan, err := dist.BroadcastValue(ctx, s.Group, math.NaN(), 0)
	require.NoError(t, err)
	assert.True(t, math.IsNaN(nan))

	var bad any
	if s.Rank() == last {
		bad = struct{ unregistered int }{}
	}
	_, err = dist.AllGatherValues(ctx, s.Group, bad)
	assert.ErrorContains(t, err, fmt.Sprintf("rank %d's value cannot travel", last))
}

func (s suite) subgroups(t *testing.T) {
	ctx := t.Context()
	members := [][]int{{0}, {1}, {1, 2}, {0, 2, 3}}[s.Size()-1]
	backwards := slices.Clone(members)
	slices.Reverse(backwards)
	sub, err := s.Subgroup(ctx, backwards)
	require.NoError(t, err)
	if !slices.Contains(members, s.Rank()) {
		assert.Nil(t, sub)
		return
	}
	defer sub.Close()
	assert.Equal(t, members, sub.WorldRanks())
	assert.Equal(t, []int{slices.Index(members, s.Rank()), len(members), s.LocalRank()}, []int{sub.Rank(), sub.Size(), sub.LocalRank()})
	got, err := dist.AllGatherValues(ctx, sub, s.Rank())
	require.NoError(t, err)
	assert.Equal(t, members, got)
	if sub.Size() < 3 {
		return
	}
	assert.Equal(t, s.Transport(), sub.Transport())
	inner, err := sub.Subgroup(ctx, []int{1, 2})
	require.NoError(t, err)
	if inner != nil {
		defer inner.Close()
		assert.Equal(t, []int{2, 3}, inner.WorldRanks())
		x := s.of(s.Rank(), torch.Float32, 5)
		require.NoError(t, inner.Broadcast(ctx, x, 1))
		same(t, s.of(3, torch.Float32, 5), x)
	}
}

// arguments checks that bad ones are refused without harm to the group, which run then uses again.
func (s suite) arguments(t *testing.T) {
	ctx, me := t.Context(), s.Rank()
	x, freed := s.of(0, torch.Float32, 4), s.of(0, torch.Float32, 4)
	freed.Free()
	second := func(_ any, err error) error { return err }
	for want, err := range map[string]error{
		"freed tensor":              s.AllReduce(ctx, freed, dist.Sum),
		"nil":                       s.Broadcast(ctx, nil, 0),
		"no data":                   s.Broadcast(ctx, torch.Call("aten::_efficientzerotensor", []int{2})[0].(*torch.Tensor), 0),
		"no rank -1":                s.Broadcast(ctx, x, -1),
		"no rank 4294967296":        s.Reduce(ctx, x, dist.Sum, 1<<32),
		"unknown reduction 9":       s.AllReduce(ctx, x, 9),
		"unknown reduction 256":     s.AllReduceFloats(ctx, []float64{1}, 256),
		"cannot average":            s.AllReduce(ctx, x.To(torch.Int64), dist.Average),
		"cannot reduce":             s.AllReduce(ctx, x.To(torch.Float8E4M3FN), dist.Sum),
		"summed or averaged":        s.AllReduce(ctx, x.To(torch.Complex64), dist.Max),
		"a single memory location":  s.AllReduce(ctx, x.Expand(2, 4), dist.Sum),
		"the whole has 3 elements":  s.AllGatherInto(ctx, x.Narrow(0, 0, 3), x),
		"one dtype and device":      s.ReduceScatter(ctx, x, x.To(torch.Float64), dist.Sum),
		"got 0 parts":               s.Scatter(ctx, x, nil, me),
		"but the output has":        s.Scatter(ctx, x, s.each(func(int) *torch.Tensor { return x.Unsqueeze(0) }), me),
		"pass one for each rank":    second(s.AllToAll(ctx, nil)),
		"more than 13 dimensions":   second(s.AllGather(ctx, torch.Ones(slices.Repeat([]int{1}, 14)))),
		"with itself":               s.Send(ctx, x, me),
		"no rank 7":                 second(s.RecvAsync(ctx, x, 7).Wait(ctx)),
		"no rank 8":                 second(dist.BroadcastValue(ctx, s.Group, 0, 8)),
		"different ranks from 0 to": second(s.Subgroup(ctx, []int{0, 0})),
	} {
		assert.ErrorContains(t, err, want)
	}
}
