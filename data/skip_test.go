package data_test

import (
	"context"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
)

// shelf has a sample for each of its errors that is nil.
type shelf []error

func (s shelf) Len() int { return len(s) }

func (s shelf) Get(_ context.Context, index int, _ *rand.Rand) (int, error) { return index, s[index] }

func withBadFiles(length int, bad ...int) shelf {
	s := make(shelf, length)
	for _, index := range bad {
		s[index] = &data.FileError{Path: fmt.Sprint(index, ".png"), Err: fs.ErrInvalid}
	}
	return s
}

func samplesFrom(t *testing.T, dataset data.Dataset[int], config data.Config, from int) (samples []int, err error) {
	loader := data.NewLoader(data.FromDataset(dataset, func(batch []int) ([]int, error) { return batch, nil }), config)
	require.NoError(t, loader.Seek(0, from))
	for batch, err := range loader.Batches(t.Context()) {
		if err != nil {
			return samples, err
		}
		samples = append(samples, batch...)
	}
	return samples, nil
}

func TestABadFileIsReplacedAlikeWithAnyWorkersAndAfterAResume(t *testing.T) {
	skipper := data.SkipBadFiles(withBadFiles(12, 1, 7, 8), 3)
	want, err := samplesFrom(t, skipper, data.Config{BatchSize: 3, Shuffle: true}, 0)
	require.NoError(t, err)
	assert.Len(t, want, 12)
	assert.Equal(t, []int{0, 2, 3, 4, 5, 6, 9, 10, 11}, slices.Compact(slices.Sorted(slices.Values(want))))
	assert.Equal(t, []string{"1.png", "7.png", "8.png"}, skipper.Skipped())

	got, err := samplesFrom(t, data.SkipBadFiles(withBadFiles(12, 1, 7, 8), 3), data.Config{BatchSize: 2, Shuffle: true, Workers: 3}, 4)
	require.NoError(t, err)
	assert.Equal(t, want[4:], got)
}

func TestSkippingHasLimits(t *testing.T) {
	for message, dataset := range map[string]data.Dataset[int]{
		"1 other files have been skipped, which is the limit": data.SkipBadFiles(withBadFiles(5, 1, 3), 1),
		"none of the 3 samples can be read":                   data.SkipBadFiles(withBadFiles(3, 0, 1, 2), 100),
		assert.AnError.Error():                                data.SkipBadFiles(shelf{nil, assert.AnError}, 100),
		"1.png: invalid argument":                             withBadFiles(2, 1),
	} {
		_, err := samplesFrom(t, dataset, data.Config{BatchSize: 1}, 0)
		assert.ErrorContains(t, err, message)
	}
}
