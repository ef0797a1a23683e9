package data_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/drift"
	"github.com/gallop-ml/gallop/torch"
)

// marked gives 0 to n-1, with a bookmark on every tenth.
func marked(n int, found, loaded *reads) data.Stream[int] {
	records := func(_ context.Context, pass data.Pass) iter.Seq2[data.Record[int], error] {
		return func(yield func(data.Record[int], error) bool) {
			from, _ := strconv.Atoi(pass.Bookmark)
			for i := from; i < n; i++ {
				found.add(i)
				record := data.Record[int]{
					Load:  func() (int, error) { loaded.add(i); return i, nil },
					Place: func() string { return fmt.Sprint("line ", i+1) },
				}
				if i%10 == 0 {
					record.Bookmark = strconv.Itoa(i)
				}
				if !yield(record, nil) {
					return
				}
			}
		}
	}
	return data.Stream[int]{Records: records, Sharding: data.ByLoader, Identity: fmt.Sprint(n, " numbers")}
}

func counted(n int, seeks bool, found *reads) data.Stream[int] {
	return data.Stream[int]{Sharding: data.ByLoader, Seeks: seeks, Read: func(_ context.Context, pass data.Pass) iter.Seq2[int, error] {
		return func(yield func(int, error) bool) {
			for i := pass.Start; i < n; i++ {
				found.add(i)
				if !yield(i, nil) {
					return
				}
			}
		}
	}}
}

func TestRecordsAreLoadedOnceAndResumeFromABookmark(t *testing.T) {
	for _, workers := range []int{0, 2} {
		config := data.Config{BatchSize: 4, Workers: workers}
		j := newJob(data.FromStream[[]int](marked(50, nil, nil), nil), 3, config)
		require.Equal(t, span(0, 24), sorted(flatten(j.windows(t, 1, 2))))
		states := j.save(t)
		require.Equal(t, states[0], states[2])

		var found, loaded reads
		resumed := newJob(data.FromStream[[]int](marked(50, &found, &loaded), nil), 2, config).load(t, states)
		require.Equal(t, span(24, 50), sorted(flatten(resumed.windows(t, 1, all))))
		require.Equal(t, span(24, 50), loaded.sorted())
		require.Equal(t, 20, found.sorted()[0])
		require.Equal(t, span(0, 50), sorted(flatten(resumed.windows(t, 1, all))), "the next epoch has no bookmark")

		require.NoError(t, j[0].Seek(0, 3))
		require.Equal(t, []int{3, 6, 9, 12}, epochOf(t, j[0])[0], "nor has a Seek")
	}
}

func TestMapAndFilterResumeExactly(t *testing.T) {
	keep := func(n int) bool { return n%10 != 0 && n/10 != 2 } // every bookmark falls on a sample that is dropped
	want := slices.DeleteFunc(span(0, 50), func(n int) bool { return !keep(n) })
	for name, c := range map[string]struct {
		stream func(*reads) data.Stream[int]
		reread int
	}{
		"records": {func(found *reads) data.Stream[int] { return marked(50, found, nil) }, 10},
		"seeks":   {func(found *reads) data.Stream[int] { return counted(50, true, found) }, 1},
		"plain":   {func(found *reads) data.Stream[int] { return counted(50, false, found) }, 50},
	} {
		source := func(found *reads) data.Source[[]int] {
			negated := data.Map(data.Filter(c.stream(found), keep), func(n int) (int, error) { return -n, nil })
			return data.FromStream[[]int](data.Map(negated, func(n int) (int, error) { return -n, nil }), nil)
		}
		for stop := 1; stop <= 9; stop++ {
			j := newJob(source(nil), 2, data.Config{BatchSize: 2, Workers: stop % 2})
			used := sorted(flatten(j.windows(t, 1, stop)))
			var found reads
			rest := flatten(newJob(source(&found), 1, data.Config{BatchSize: 3}).load(t, j.save(t)).windows(t, 1, all))
			require.Equal(t, want, append(used, rest...), name)
			require.Greater(t, found.sorted()[0], slices.Max(used)-c.reread, name)
		}
	}
}

func TestMapRunsOnlyOnTheRankThatGetsTheSample(t *testing.T) {
	var mapped reads
	stream := data.Map(counted(20, false, nil), func(n int) (int, error) { mapped.add(n); return n, nil })
	newJob(data.FromStream[[]int](stream, nil), 3, data.Config{BatchSize: 2}).windows(t, 1, all)
	require.Equal(t, span(0, 20), mapped.sorted())
}

func TestRecordFailures(t *testing.T) {
	both := marked(5, nil, nil)
	both.Read = counted(5, false, nil).Read
	failing := func(fail func() error) data.Stream[int] {
		return data.Map(marked(5, nil, nil), func(n int) (int, error) {
			if n == 3 {
				return 0, fail()
			}
			return n, nil
		})
	}
	everything := func(int) bool { return true }
	for want, stream := range map[string]data.Stream[int]{
		"cannot also have Read":             both,
		"no Read function":                  data.Filter(data.Stream[int]{Sharding: data.ByLoader}, everything),
		"sample 3: line 4: too long":        failing(func() error { return errors.New("too long") }),
		"sample 3: line 4: panic: no way":   failing(func() error { panic("no way") }),
		"sample 3: line 4: before a filter": data.Filter(failing(func() error { return errors.New("before a filter") }), everything),
	} {
		_, err := drain(t.Context(), data.NewLoader(data.FromStream[[]int](stream, nil), data.Config{BatchSize: 2, Workers: 1}))
		require.ErrorContains(t, err, want)
	}
}

func TestAnotherIdentityIsRefusedWithinAnEpoch(t *testing.T) {
	jobOf := func(n int) job[[]int] {
		return newJob(data.FromStream[[]int](marked(n, nil, nil), nil), 1, data.Config{BatchSize: 2})
	}
	j := jobOf(20)
	j.windows(t, 1, 1)
	require.ErrorContains(t, jobOf(21)[0].LoadState(j.save(t)[0]), `it was "20 numbers", and is now "21 numbers"`)
	j.windows(t, 1, all)
	require.NoError(t, jobOf(21)[0].LoadState(j.save(t)[0]))
}

func TestRanksCanCompareIdentities(t *testing.T) {
	orders := map[uint32]bool{}
	for _, n := range []int{20, 20, 21} {
		for range data.NewLoader(data.FromStream[[]int](marked(n, nil, nil), nil), data.Config{BatchSize: 2}).Batches(t.Context()) {
			orders[drift.NoteFeeds(nil)[0].Order] = true
		}
	}
	require.Len(t, orders, 2)
}

func TestStreamWithoutRecordsSavesWhatItAlwaysDid(t *testing.T) {
	const released = `{"epoch":0,"sample":4,"begun":true,"kind":"stream","seed":42}`
	for _, seeks := range []bool{false, true} {
		j := newJob(data.FromStream[[]int](counted(7, seeks, nil), nil), 1, data.Config{BatchSize: 2})
		j.windows(t, 1, 2)
		require.JSONEq(t, released, string(j.save(t)[0].Values))
		j.windows(t, 1, all)
		require.NoError(t, j[0].LoadState(torch.State{Values: []byte(released)}))
		require.Equal(t, [][]int{{4, 5}, {6}}, epochOf(t, j[0]))
	}
}
