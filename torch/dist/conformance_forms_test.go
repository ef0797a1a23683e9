package dist_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// The conformance suite's tests of what is built around the collectives.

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
		assert.NoError(t, sub.Close())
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
