package data_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestPackSequencesMatchesTransformers(t *testing.T) {
	samples := []data.Sequence{{Tokens: []int{5, 6, 2}, Labels: []int{-100, 6, 2}}, {Tokens: []int{2}}, {Tokens: []int{7, 2, 8, 2}}}
	py := oracle.Run(t, `
		import transformers
		batch = transformers.DataCollatorWithFlattening()([{"input_ids": [5, 6, 2], "labels": [-100, 6, 2]}, {"input_ids": [2], "labels": [2]}, {"input_ids": [7, 2, 8, 2], "labels": [7, 2, 8, 2]}])
		allowed = torch.block_diag(*[torch.ones(n, n).tril() for n in (3, 1, 4)]).bool()[None, None]`, nil)
	batch, err := data.PackSequences(samples)
	require.NoError(t, err)
	oracle.Equal(t, py.Tensor(`batch["input_ids"]`), batch.Tokens)
	oracle.Equal(t, py.Tensor(`batch["position_ids"]`), batch.Positions)
	oracle.Equal(t, py.Tensor(`batch["labels"]`), batch.Labels)
	oracle.Equal(t, py.Tensor("allowed"), batch.Allowed())
	assert.Equal(t, []int{3, 1, 4}, batch.Lengths)
	assert.Equal(t, 5, batch.Targets)
	assert.Equal(t, []int{7, 2, 8, 2}, samples[2].Tokens, "a sample is not written to")
}

func TestPackBinsPadsEachRowWithASequenceOfItsOwn(t *testing.T) {
	batch, err := data.PackBins([][]data.Sequence{{{Tokens: []int{1, 2}}}, {{Tokens: []int{3, 4}}, {Tokens: []int{5, 6}}}})
	require.NoError(t, err)
	assert.Equal(t, []int{1, 2, 0, 0, 3, 4, 5, 6}, torch.ToSlice[int](batch.Tokens))
	assert.Equal(t, []int{-100, 2, -100, -100, -100, 4, -100, 6}, torch.ToSlice[int](batch.Labels))
	assert.Equal(t, []int{2, 2, 2, 2}, batch.Lengths)
	assert.Equal(t, 3, batch.Targets)
}

func TestBinsHoldEachSequenceOnceAndWasteLittle(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		capacity := rapid.IntRange(1, 60).Draw(t, "capacity")
		var sequences []data.Sequence
		for i, length := range rapid.SliceOf(rapid.IntRange(1, capacity)).Draw(t, "lengths") {
			sequences = append(sequences, data.Sequence{Tokens: slices.Repeat([]int{i}, length)})
		}
		bins, err := data.Bins(sequences, capacity)
		require.NoError(t, err)
		assert.ElementsMatch(t, sequences, slices.Concat(bins...))
		var rooms []int
		for _, bin := range bins {
			room := capacity
			for _, s := range bin {
				room -= len(s.Tokens)
			}
			require.GreaterOrEqual(t, room, 0)
			if len(rooms) > 0 {
				require.Less(t, slices.Max(rooms), len(bin[0].Tokens), "a bin was opened although an earlier one had room")
			}
			rooms = append(rooms, room)
		}
	})
}

func TestABadSequenceIsNamed(t *testing.T) {
	good := data.Sequence{Tokens: []int{1, 2}}
	for message, bad := range map[string]data.Sequence{"has no tokens": {}, "3 tokens and 2 labels": {Tokens: []int{1, 2, 3}, Labels: []int{2, 3}}} {
		loader := data.NewLoader(data.FromDataset(data.Slice[data.Sequence]{good, bad}, data.PackSequences), data.Config{BatchSize: 2})
		var failure error
		for _, err := range loader.Batches(t.Context()) {
			failure = err
		}
		assert.ErrorContains(t, failure, message)
		assert.ErrorContains(t, failure, "sample 1")
	}
	_, err := data.Bins([]data.Sequence{good, {Tokens: make([]int, 5)}}, 4)
	assert.ErrorContains(t, err, "its 5 tokens do not fit a bin of 4")
}
