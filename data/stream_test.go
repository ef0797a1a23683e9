package data_test

import (
	"context"
	"errors"
	"iter"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
)

// shards gives rank r sizes[r] values, which follow those of the ranks before it.
func shards(seeks bool, log *reads, sizes ...int) data.Source[[]int] {
	return streamOf(data.BySource, seeks, log, func(pass data.Pass) []int {
		from := 0
		for _, size := range sizes[:pass.Rank] {
			from += size
		}
		return span(from, from+sizes[pass.Rank])
	})
}

func TestShardedSourceIsNotShardedAgain(t *testing.T) {
	for _, workers := range []int{0, 2} {
		var log reads
		got := newJob(shards(false, &log, 8, 8), 2, data.Config{BatchSize: 3, Workers: workers}).windows(t, 1, all)
		require.Equal(t, span(0, 8), flatten(got[:1]))
		require.Equal(t, span(8, 16), flatten(got[1:]))
		require.Equal(t, span(0, 16), log.sorted())
	}
}

func TestUnevenStreams(t *testing.T) {
	for _, workers := range []int{0, 2} {
		j := newJob(shards(false, nil, 3, 5), 2, data.Config{BatchSize: 1, Workers: workers})
		for epoch := range 2 {
			require.Equal(t, epoch, j[0].Epoch())
			require.Equal(t, [][][][]int{{{{0}, {1}}, {{2}}, nil}, {{{3}, {4}}, {{5}, {6}}, {{7}}}}, j.windows(t, 2, all))
		}
		require.Len(t, epochOf(t, j[0]), 3, "Batches waits for no other rank")
		require.Equal(t, -1, j[0].Len())
	}
}

func TestOnlyShardedStreamsAskOtherRanks(t *testing.T) {
	whole := streamOf(data.ByLoader, false, nil, func(pass data.Pass) []int { return span(0, 5*pass.WorldSize) })
	for _, c := range []struct {
		source data.Source[[]int]
		want   [][][]int
		asked  int
	}{
		{numbers(5, nil), [][][]int{{{1, 3}}, nil}, 0},
		{whole, [][][]int{{{1, 3}}, nil}, 0},
		{shards(false, nil, 0, 3), [][][]int{{{0, 1}}, {{2}}}, 3},
	} {
		asked := 0
		loader := data.NewLoader(c.source, data.Config{BatchSize: 2, Unpadded: true, Rank: 1, WorldSize: 2,
			AnyRank: func(_ context.Context, mine bool) (bool, error) { asked++; return mine, nil }})
		require.Equal(t, c.want, job[[]int]{loader}.windows(t, 1, all)[0])
		require.Equal(t, c.asked, asked)
	}
}

func TestFailedExchangeLosesNoBatch(t *testing.T) {
	failure := errors.New("rank 1 is gone")
	loader := data.NewLoader(shards(false, nil, 2), data.Config{BatchSize: 1, WorldSize: 2,
		AnyRank: func(context.Context, bool) (bool, error) { return false, failure }})
	var errs []error
	for _, err := range loader.Windows(t.Context(), 1) {
		errs = append(errs, err)
	}
	require.Len(t, errs, 1)
	require.ErrorIs(t, errs[0], failure)
	require.Equal(t, [][]int{{0}, {1}}, epochOf(t, loader))
}

func TestShardedStreamResumes(t *testing.T) {
	for _, seeks := range []bool{false, true} {
		for stop := 1; stop <= 4; stop++ {
			config := data.Config{BatchSize: 2, Workers: stop % 2}
			j := newJob(shards(seeks, nil, 0, 3, 7), 3, config)
			used := flatten(j.windows(t, 1, stop))
			states := j.save(t)

			var log reads
			config.BatchSize = 3
			resumed := newJob(shards(seeks, &log, 0, 3, 7), 3, config).load(t, states)
			rest := flatten(resumed.windows(t, 1, all))
			require.Equal(t, span(0, 10), sorted(append(used, rest...)))
			if seeks {
				require.Equal(t, sorted(rest), log.sorted())
			}

			smaller := newJob(shards(seeks, nil, 5, 5), 2, config)
			require.True(t, smaller[0].PerRank())
			assert.ErrorContains(t, smaller[0].LoadState(states[0]), "read by 3 ranks, not 2: finish the epoch with 3")
			assert.ErrorContains(t, j[1].LoadState(states[0]), "the state of rank 0, not of rank 1")
			require.Len(t, flatten(smaller.load(t, resumed.save(t)).windows(t, 1, all)), 10, "between epochs any size will do")
			require.Equal(t, 2, smaller[1].Epoch())
		}
	}
}

func TestStreamThatShrank(t *testing.T) {
	loader := data.NewLoader(shards(false, nil, 3), data.Config{BatchSize: 1})
	require.NoError(t, loader.Seek(0, 5))
	_, err := drain(t.Context(), loader)
	require.ErrorContains(t, err, "ended after 3 samples, but 5 were used before")
}

func TestStreamFailures(t *testing.T) {
	for want, fail := range map[string]func(cancel func()) error{
		"loading sample 3: bad record":    func(func()) error { return errors.New("bad record") },
		"loading sample 3: panic: no way": func(func()) error { panic("no way") },
		"context canceled":                func(cancel func()) error { cancel(); return nil },
	} {
		for _, workers := range []int{0, 2} {
			ctx, cancel := context.WithCancel(t.Context())
			broken := true
			loader := data.NewLoader(data.FromStream[[]int](data.Stream[int]{
				Sharding: data.ByLoader,
				Read: func(context.Context, data.Pass) iter.Seq2[int, error] {
					return func(yield func(int, error) bool) {
						for i := range 6 {
							if i == 3 && broken {
								if err := fail(cancel); err != nil {
									yield(0, err)
								}
								return
							}
							if !yield(i, nil) {
								return
							}
						}
					}
				},
			}, nil), data.Config{BatchSize: 2, Workers: workers})
			before, err := drain(ctx, loader)
			cancel()
			require.ErrorContains(t, err, want)
			broken = false
			require.Equal(t, span(0, 6), slices.Concat(append(before, epochOf(t, loader)...)...))
		}
	}
}

func TestStreamDraws(t *testing.T) {
	seen := map[uint64]bool{}
	for _, pass := range []data.Pass{{}, {Seed: 1}, {Epoch: 1}, {Rank: 1}} {
		resumed := pass
		resumed.Start = 1
		for sample := range 2 {
			seen[pass.Random(sample).Uint64()] = true
			require.Equal(t, pass.Random(sample).Uint64(), resumed.Random(sample).Uint64())
		}
	}
	require.Len(t, seen, 8)
}
