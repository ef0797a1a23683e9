package data_test

import (
	"math"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
)

func TestDistributedOrderEqualsPyTorch(t *testing.T) {
	var cases []struct {
		N, World, Rank, Epoch int
		Seed                  uint64
		Shuffle, Drop         bool
		Indices               []int
		Batches               [][]int
	}
	oracle.Run(t, `
		from itertools import product
		from torch.utils.data import BatchSampler, DistributedSampler
		cases = []
		for n, world, seed, epoch, shuffle, drop in product(
				[1, 2, 7, 10, 64, 1001], [1, 2, 3, 8], [0, 42, 2**40 + 1], [0, 1, 5], [False, True], [False, True]):
			for rank in range(world):
				s = DistributedSampler(range(n), world, rank, shuffle, seed, drop)
				s.set_epoch(epoch)
				cases.append(dict(n=n, world=world, rank=rank, seed=seed, epoch=epoch, shuffle=shuffle, drop=drop,
					indices=list(s), batches=list(BatchSampler(s, 3, drop))))`, nil).Decode("cases", &cases)
	require.Len(t, cases, 6*14*3*3*4)

	before := rng.Capture()
	for _, c := range cases {
		sampler := data.DistributedSampler{Sampler: data.SequentialSampler{N: c.N}, Rank: c.Rank, WorldSize: c.World, DropLast: c.Drop}
		if c.Shuffle {
			sampler.Sampler = data.RandomSampler{N: c.N}
		}
		indices, err := sampler.Indices(c.Seed, c.Epoch, 0)
		require.NoError(t, err)
		require.Equal(t, c.Indices, indices, c)
		require.Equal(t, len(c.Indices), sampler.Len(), c)

		batches, err := data.BatchSampler{Sampler: sampler, Size: 3, DropLast: c.Drop}.Batches(c.Seed, c.Epoch, 0)
		require.NoError(t, err)
		require.True(t, slices.EqualFunc(c.Batches, batches, slices.Equal), c)

		loader := data.NewLoader(numbers(c.N, nil), data.Config{
			BatchSize: 3, Shuffle: c.Shuffle, DropLast: c.Drop, Seed: &c.Seed, Rank: c.Rank, WorldSize: c.World,
		})
		require.Equal(t, len(c.Batches), loader.Len(), c)
		require.NoError(t, loader.Seek(c.Epoch, 0))
		batches, err = drain(t.Context(), loader)
		if len(c.Batches) == 0 {
			require.ErrorContains(t, err, "DropLast leaves nothing")
		} else {
			require.Equal(t, c.Batches, batches, c)
		}
	}
	require.True(t, before == rng.Capture(), "sampling leaves the default generator alone")
}

func TestRandomSamplersEqualPyTorch(t *testing.T) {
	weights := []float64{0.1, 0, 3, 1, 0.5, 2}
	py := oracle.Run(t, `from torch.utils.data import RandomSampler, WeightedRandomSampler`, oracle.Vars{"w": weights})
	for python, sampler := range map[string]data.Sampler{
		"RandomSampler(range(50), False, None, g)": data.RandomSampler{N: 50},
		"RandomSampler(range(50), False, 7, g)":    data.RandomSampler{N: 50, Count: 7},
		"RandomSampler(range(50), False, 120, g)":  data.RandomSampler{N: 50, Count: 120},
		"RandomSampler(range(50), True, 77, g)":    data.RandomSampler{N: 50, Count: 77, Replacement: true},
		"WeightedRandomSampler(w, 6, True, g)":     data.WeightedSampler{Weights: weights},
		"WeightedRandomSampler(w, 99, True, g)":    data.WeightedSampler{Weights: weights, Count: 99},
		"WeightedRandomSampler(w, 5, False, g)":    data.WeightedSampler{Weights: weights, Count: 5, NoReplacement: true},
	} {
		for _, seed := range []uint64{0, 42} {
			for epoch := range 3 {
				var want []int
				py.Run(`g = torch.Generator().manual_seed(seed + epoch)`, oracle.Vars{"seed": seed, "epoch": epoch})
				py.Decode("list("+python+")", &want)
				require.Equal(t, len(want), sampler.Len(), python)
				for _, start := range []int{0, 3, len(want)} {
					got, err := sampler.Indices(seed, epoch, start)
					require.NoError(t, err)
					require.Equal(t, want[start:], got, python)
				}
				j := newJob(numbers(50, nil), 2, data.Config{BatchSize: 4, Sampler: sampler, Seed: &seed, Unpadded: true})
				for _, loader := range j {
					require.NoError(t, loader.Seek(epoch, 0))
				}
				require.Equal(t, want, flatten(j.windows(t, 1, all)), python)
			}
		}
	}
}

// One more weight, of 0, is too many for PyTorch, but should change nothing that is drawn.
func TestWeightedSamplerGoesPastPyTorchsLimit(t *testing.T) {
	const limit = 1 << 24
	weights := make([]float64, limit+1)
	for i := range limit {
		weights[i] = float64(i % 7)
	}
	py := oracle.Run(t, `
		def draw(count, replacement):
			w = (torch.arange(2**24) % 7).double()
			return torch.multinomial(w, count, replacement, generator=torch.Generator().manual_seed(5))`, nil)
	for python, sampler := range map[string]data.WeightedSampler{
		"draw(2**20 + 500, True)": {Weights: weights, Count: 1<<20 + 500},
		"draw(1000, False)":       {Weights: weights, Count: 1000, NoReplacement: true},
	} {
		var want []int
		py.Decode(python+"[-1000:].tolist()", &want)
		got, err := sampler.Indices(3, 2, sampler.Count-1000)
		require.NoError(t, err)
		assert.Equal(t, want, got, python)
	}

	weights[limit] = 1e30
	got, err := data.WeightedSampler{Weights: weights, Count: 2}.Indices(0, 0, 0)
	require.NoError(t, err)
	assert.Equal(t, []int{limit, limit}, got)
}

func TestShufflingTakesOnlyTheMemoryOfItsIndices(t *testing.T) {
	const samples = 1 << 23
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	loader := data.NewLoader(numbers(samples, nil), data.Config{BatchSize: 1, Shuffle: true})
	native.Collect()
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	heapBefore, tensorsBefore := heap(), torch.LiveBytes()
	var tensorsMost atomic.Int64
	defer native.Observe(func(call native.Observed) error {
		if call.Name != "memory.cpu_bytes" {
			tensorsMost.Store(max(tensorsMost.Load(), torch.LiveBytes()))
		}
		return nil
	})()
	for epoch := range 2 {
		require.NoError(t, loader.Seek(epoch, 1))
	}
	assert.Less(t, heap()-heapBefore+tensorsMost.Load()-tensorsBefore, int64(8*samples*11/10))
}

func TestSamplersStartAtASample(t *testing.T) {
	ten := data.SequentialSampler{N: 10}
	for _, c := range []struct {
		sampler data.Sampler
		want    [][]int
	}{
		{ten, [][]int{{3, 4, 5}, {6, 7, 8}, {9}}},
		{data.DistributedSampler{Sampler: ten, Rank: 1, WorldSize: 2}, [][]int{{4, 6, 8}, {0}}},
		{data.DistributedSampler{Sampler: ten, Rank: 1, WorldSize: 2, Unpadded: true}, [][]int{{4, 6, 8}}},
		{data.DistributedSampler{Sampler: ten, Rank: 0, WorldSize: 2, Unpadded: true}, [][]int{{3, 5, 7}, {9}}},
		{data.DistributedSampler{Sampler: ten, Rank: 0, WorldSize: 2, DropLast: true}, [][]int{{3, 5, 7}}},
	} {
		got, err := data.BatchSampler{Sampler: c.sampler, Size: 3}.Batches(0, 0, 3)
		require.NoError(t, err)
		require.Equal(t, c.want, got)
	}
}

func TestSamplerErrors(t *testing.T) {
	for _, c := range []struct {
		sampler      data.Sampler
		epoch, start int
		want         string
	}{
		{data.SequentialSampler{N: 3}, 0, 4, "cannot start at sample 4 of an epoch that has 3"},
		{data.SequentialSampler{N: -1}, 0, 0, "cannot have -1 samples"},
		{data.RandomSampler{N: 3}, 0, -1, "cannot start at sample -1"},
		{data.RandomSampler{N: 3}, -1, 0, "no epoch -1"},
		{data.RandomSampler{N: 1 << 50}, 0, 0, "does not fit in memory"},
		{data.RandomSampler{Count: 3}, 0, 0, "cannot draw 3 samples from 0"},
		{data.WeightedSampler{Weights: []float64{1, math.NaN()}}, 0, 0, "sample 1 has weight NaN"},
		{data.WeightedSampler{Weights: []float64{-1}}, 0, 0, "sample 0 has weight -1"},
		{data.WeightedSampler{Weights: []float64{0}}, 0, 0, "at least one weight above 0"},
		{data.WeightedSampler{Weights: []float64{1, 0}, NoReplacement: true}, 0, 0, "only 1 weights are above 0"},
		{data.DistributedSampler{WorldSize: 1}, 0, 0, "needs a Sampler"},
		{data.DistributedSampler{Sampler: data.SequentialSampler{N: 3}}, 0, 0, "no rank 0 in a world of size 0"},
		{nil, 0, 0, "a BatchSampler needs a Sampler"},
	} {
		_, err := data.BatchSampler{Sampler: c.sampler, Size: 1}.Batches(0, c.epoch, c.start)
		assert.ErrorContains(t, err, c.want)
	}
}
