package data_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

type pair struct{ X, y *torch.Tensor }

func valuesOf(t *testing.T, d data.Dataset[int]) []int {
	values := make([]int, d.Len())
	for i := range values {
		var err error
		values[i], err = d.Get(t.Context(), i, nil)
		require.NoError(t, err)
	}
	for _, index := range []int{-1, d.Len()} {
		_, err := d.Get(t.Context(), index, nil)
		require.ErrorContains(t, err, "outside a dataset")
	}
	return values
}

func TestSplitEqualsPyTorch(t *testing.T) {
	d := data.Slice[int](span(0, 23))
	py := oracle.Run(t, `split = lambda sizes: [list(s) for s in torch.utils.data.random_split(range(23), sizes, torch.Generator().manual_seed(7))]`, nil)
	must := func(parts []data.Dataset[int], err error) []data.Dataset[int] {
		require.NoError(t, err)
		return parts
	}
	for sizes, parts := range map[string][]data.Dataset[int]{
		"[20, 0, 3]":      must(data.Split(d, 7, 20, 0, 3)),
		"[0.9, 0.1]":      must(data.Split(d, 7, 0.9, 0.1)),
		"[0.3, 0.3, 0.4]": must(data.Split(d, 7, 0.3, 0.3, 0.4)),
	} {
		var want, got [][]int
		py.Decode("split("+sizes+")", &want)
		for _, part := range parts {
			got = append(got, valuesOf(t, part))
		}
		require.Equal(t, want, got)
	}
	for _, fractions := range [][]float64{nil, {0.5}, {1.5, -0.5}, {math.NaN()}, {math.Inf(1)}} {
		_, err := data.Split(d, 7, fractions...)
		assert.ErrorContains(t, err, "cannot split", fractions)
	}
	_, err := data.Split(d, 7, 20, 4)
	require.ErrorContains(t, err, "counts that add up to 23")
}

func TestSubsetAndConcat(t *testing.T) {
	joined := data.Concat[int](data.Slice[int]{}, data.Slice[int]{10, 11}, data.Slice[int]{}, data.Slice[int]{12})
	require.Equal(t, []int{10, 11, 12}, valuesOf(t, joined))
	require.Empty(t, valuesOf(t, data.Concat[int]()))

	some, err := data.Subset(joined, []int{2, 0, 2})
	require.NoError(t, err)
	require.Equal(t, []int{12, 10, 12}, valuesOf(t, some))
	_, err = data.Subset(joined, []int{3})
	require.ErrorContains(t, err, "index 3 is outside a dataset of 3 samples")
}

func TestWholeBatchesEqualStackedSamples(t *testing.T) {
	var rows *data.Tensors[pair]
	torch.Scope(func() { rows = data.FromTensors(pair{torch.Randn([]int{30, 2, 3}), torch.Arange(30)}) })
	parts, err := data.Split(rows, 1, 20, 10)
	require.NoError(t, err)
	nested, err := data.Subset(parts[0], span(3, 17))
	require.NoError(t, err)

	for _, d := range []data.Dataset[pair]{rows, parts[1], nested, data.Concat(parts...)} {
		config := data.Config{BatchSize: 4, Shuffle: true, Rank: 1, WorldSize: 2}
		want := epochOf(t, data.NewLoader(data.FromDataset(d, data.Stack[pair]), config))
		got := epochOf(t, data.NewLoader(data.FromDataset[pair](d, nil), config))
		require.Len(t, got, (d.Len()+7)/8)
		for i := range want {
			oracle.Equal(t, want[i].X, got[i].X)
			oracle.Equal(t, want[i].y, got[i].y)
		}
	}
}

func TestFromTensors(t *testing.T) {
	x := torch.Arange(3)
	given := map[string][]*pair{"a": {{X: x}}}
	batches := epochOf(t, data.NewLoader(data.FromTensors(given), data.Config{BatchSize: 2}))
	require.Equal(t, []int{0, 1}, torch.ToSlice[int](batches[0]["a"][0].X))
	require.Equal(t, []int{2}, torch.ToSlice[int](batches[1]["a"][0].X))
	require.Nil(t, batches[1]["a"][0].y)
	require.Same(t, x, given["a"][0].X, "the argument is left alone")

	for want, value := range map[string]any{
		"field y has 4 rows, but field X has 3": pair{x, torch.Arange(4)},
		"the value has no dimensions":           torch.FromScalar(1),
		"holds no tensor":                       pair{},
		"field names is a []string":             map[string]any{"x": x, "names": []string{"a", "b", "c"}},
	} {
		assert.ErrorContains(t, torch.Try(func() { data.FromTensors(value) }), want)
	}
}
