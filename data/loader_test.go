package data_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

func TestEpochsDifferByThemselves(t *testing.T) {
	loader := data.NewLoader(numbers(64, nil), data.Config{BatchSize: 4, Shuffle: true})
	var orders [][]int
	for epoch := range 3 {
		require.Equal(t, epoch, loader.Epoch())
		order := slices.Concat(epochOf(t, loader)...)
		require.Equal(t, span(0, 64), sorted(order))
		require.NotContains(t, orders, order)
		orders = append(orders, order)
	}
}

func TestWindows(t *testing.T) {
	for name, c := range map[string]struct {
		n, world int
		config   data.Config
		want     [][][][]int
	}{
		"a short last window": {5, 1, data.Config{BatchSize: 1}, [][][][]int{{{{0}, {1}}, {{2}, {3}}, {{4}}}}},
		"padded":              {5, 2, data.Config{BatchSize: 1}, [][][][]int{{{{0}, {2}}, {{4}}}, {{{1}, {3}}, {{0}}}}},
		"unpadded":            {5, 2, data.Config{BatchSize: 1, Unpadded: true}, [][][][]int{{{{0}, {2}}, {{4}}}, {{{1}, {3}}, nil}}},
		"drop last":           {7, 2, data.Config{BatchSize: 2, DropLast: true}, [][][][]int{{{{0, 2}}}, {{{1, 3}}}}},
		"everything at once":  {3, 1, data.Config{BatchSize: math.MaxInt}, [][][][]int{{{{0, 1, 2}}}}},
		"nothing to evaluate": {0, 2, data.Config{BatchSize: 1, Unpadded: true}, [][][][]int{nil, nil}},
	} {
		for _, c.config.Workers = range []int{0, 3} {
			assert.Equal(t, c.want, newJob(numbers(c.n, nil), c.world, c.config).windows(t, 2, all), name)
		}
	}
}

func TestEvaluationGathersEachSampleOnce(t *testing.T) {
	for _, c := range []struct{ n, world int }{{9, 2}, {1, 3}} {
		ranks.Run(t, c.world, func(t *testing.T) {
			group := ranks.Group(t)
			loader := data.NewLoader(data.FromTensors(torch.Arange(c.n)), data.Config{
				BatchSize: 5, Unpadded: true, Rank: group.Rank(), WorldSize: group.Size(),
			})
			mine := append(epochOf(t, loader), torch.Arange(0))
			shards, err := group.AllGather(t.Context(), torch.Cat(mine, 0))
			require.NoError(t, err)
			rows := torch.Cat(shards, 0)
			require.Equal(t, span(0, c.n), sorted(torch.ToSlice[int](rows)))
			require.Equal(t, float64(c.n-1)/2, rows.To(torch.Float64).Mean().Item())
		})
	}
}

func TestEachSampleHasItsOwnDraws(t *testing.T) {
	source := data.FromDataset[[]uint64](dataset[uint64]{24, func(_ context.Context, _ int, random *rand.Rand) (uint64, error) {
		return random.Uint64(), nil
	}}, nil)
	config := data.Config{BatchSize: 2, Shuffle: true}
	reference := newJob(source, 1, config)
	first, second := flatten(reference.windows(t, 1, all)), flatten(reference.windows(t, 1, all))
	reseeded := flatten(newJob(source, 1, data.Config{BatchSize: 2, Seed: new(uint64(0))}).windows(t, 1, all))
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(slices.Concat(first, second, reseeded)))), 72)

	for _, config.Workers = range []int{0, 1, 4} {
		for world := 1; world <= 2; world++ {
			j := newJob(source, world, config)
			require.Equal(t, first, flatten(j.windows(t, 1, all)))
			before := flatten(j.windows(t, 1, 3))
			after := flatten(newJob(source, 3-world, config).load(t, j.save(t)).windows(t, 1, all))
			require.Equal(t, second, append(before, after...))
		}
	}
}

func TestBatchesMoveToTheDevice(t *testing.T) {
	batchesMoveTo(t, torch.Meta)
	missing := data.Config{BatchSize: 1, Device: torch.CUDA(cuda.DeviceCount())}
	_, err := drain(t.Context(), data.NewLoader(data.FromTensors(torch.Arange(2)), missing))
	require.Error(t, err, "a missing device is no reason to stay on the CPU")
}

func batchesMoveTo(t *testing.T, device torch.Device) {
	type batch struct {
		X     *torch.Tensor
		More  map[string]any
		Names []string
	}
	type sample struct {
		X     []float32
		More  map[string]any
		Names string
	}
	samples := data.Slice[sample]{{[]float32{1, 2}, map[string]any{"y": 3}, "a"}, {[]float32{4, 5}, map[string]any{"y": 6}, "b"}}
	for _, workers := range []int{0, 2} {
		loader := data.NewLoader(data.FromDataset[batch](samples, nil), data.Config{BatchSize: 2, Workers: workers, Device: device})
		got, err := drain(t.Context(), loader)
		require.NoError(t, err)
		require.Equal(t, device, got[0].X.Device())
		require.Equal(t, device, got[0].More["y"].(*torch.Tensor).Device())
		require.Equal(t, []string{"a", "b"}, got[0].Names)
		if device != torch.Meta {
			require.Equal(t, []float32{1, 2, 4, 5}, torch.ToSlice[float32](got[0].X))
		}
	}
}

func TestBadSettings(t *testing.T) {
	four := numbers(4, nil)
	stream := func(sharding data.Sharding, n int) data.Source[[]int] {
		return streamOf(sharding, false, nil, func(data.Pass) []int { return span(0, n) })
	}
	for _, c := range []struct {
		source data.Source[[]int]
		config data.Config
		want   string
	}{
		{nil, data.Config{BatchSize: 1}, "the source is nil"},
		{data.FromDataset[[]int, int](nil, nil), data.Config{BatchSize: 1}, "the dataset is nil"},
		{data.FromStream[[]int](data.Stream[int]{}, nil), data.Config{BatchSize: 1}, "no Read function"},
		{numbers(-1, nil), data.Config{BatchSize: 1}, "it has -1 samples"},
		{numbers(0, nil), data.Config{BatchSize: 1, Shuffle: true}, "has no samples"},
		{four, data.Config{}, "BatchSize is 0"},
		{four, data.Config{BatchSize: 1, Rank: 1}, "no rank 1 in a world of size 1"},
		{four, data.Config{BatchSize: 1, Workers: -1}, "-1 Workers"},
		{four, data.Config{BatchSize: 1, Prefetch: math.MaxInt}, "each must be from 0"},
		{four, data.Config{BatchSize: 5, DropLast: true}, "DropLast leaves nothing of 4 samples"},
		{four, data.Config{BatchSize: 1, Shuffle: true, Sampler: data.RandomSampler{N: 4}}, "both Shuffle and Sampler"},
		{four, data.Config{BatchSize: 1, Sampler: data.SequentialSampler{N: 5}}, "index 4 is outside a dataset of 4"},
		{four, data.Config{BatchSize: 1, Sampler: &data.DistributedSampler{}}, "divides the order among the ranks itself"},
		{stream(0, 4), data.Config{BatchSize: 1}, "set Sharding"},
		{stream(data.ByLoader, 4), data.Config{BatchSize: 1, Shuffle: true}, "a stream has no indices"},
		{stream(data.ByLoader, 0), data.Config{BatchSize: 1}, "has no samples"},
		{stream(data.ByLoader, 4), data.Config{BatchSize: 5, DropLast: true}, "DropLast leaves nothing of 4 samples"},
		{stream(data.BySource, 0), data.Config{BatchSize: 1}, "gave no rank a batch"},
	} {
		loader := data.NewLoader(c.source, c.config)
		_, err := drain(t.Context(), loader)
		assert.ErrorContains(t, err, c.want)
		assert.Zero(t, loader.Epoch(), c.want)
	}

	firstError := func(loader *data.Loader[[]int], size int) error {
		for _, err := range loader.Windows(t.Context(), size) {
			return err
		}
		return nil
	}
	loader := data.NewLoader(four, data.Config{BatchSize: 4})
	assert.ErrorContains(t, firstError(loader, 0), "a window cannot have 0 batches")
	assert.ErrorContains(t, firstError(new(data.Loader[[]int]), 1), "NewLoader")
	assert.ErrorContains(t, firstError(data.NewLoader(stream(data.BySource, 4), data.Config{BatchSize: 1, WorldSize: 2}), 1), "AnyRank")
	for range loader.Batches(t.Context()) {
		assert.ErrorContains(t, firstError(loader, 1), "another loop")
	}
	require.Equal(t, 1, loader.Epoch())
}

func TestALoopLeftEarlyGoesOnUnlessTheLoaderStartsAfresh(t *testing.T) {
	firstTwo := func(loader *data.Loader[[]int]) (samples []int) {
		for batch, err := range loader.Batches(t.Context()) {
			require.NoError(t, err)
			if samples = append(samples, batch...); len(samples) == 4 {
				break
			}
		}
		return samples
	}
	for _, workers := range []int{0, 2} {
		for _, source := range []data.Source[[]int]{
			numbers(8, nil), streamOf(data.ByLoader, false, nil, func(data.Pass) []int { return span(0, 8) }),
		} {
			config := data.Config{BatchSize: 2, Workers: workers}
			plain := data.NewLoader(source, config)
			assert.Equal(t, [][]int{span(0, 4), span(4, 8), nil}, [][]int{firstTwo(plain), firstTwo(plain), firstTwo(plain)})

			afresh := data.NewLoader(source, config).Afresh()
			assert.Equal(t, [][]int{span(0, 4), span(0, 4)}, [][]int{firstTwo(afresh), firstTwo(afresh)})
			assert.Len(t, epochOf(t, afresh), 4)
			assert.Equal(t, 1, afresh.Epoch())

			for range afresh.Batches(t.Context()) {
				require.NoError(t, afresh.Seek(3, 2))
				break
			}
			assert.Equal(t, [][]int{span(2, 6), span(0, 4)}, [][]int{firstTwo(afresh), firstTwo(afresh)})
			assert.Equal(t, 3, afresh.Epoch())
		}
	}
}
