package data_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
)

func TestResumeInNewProcesses(t *testing.T) {
	file := filepath.Join(ranks.Dir(t), "loader.json")
	newLoader := func(t *testing.T) *data.Loader[[]int] {
		group := ranks.Group(t)
		return data.NewLoader(numbers(64, nil), data.Config{BatchSize: 4, Shuffle: true, Workers: 2, Rank: group.Rank(), WorldSize: group.Size()})
	}
	ranks.Run(t, 2, func(t *testing.T) {
		loader := newLoader(t)
		epochOf(t, loader)
		job[[]int]{loader}.windows(t, 1, 3)
		if os.Getenv("RANK") == "0" {
			require.NoError(t, os.WriteFile(file, stateOf(t, loader).Values, 0o600))
		}
	})
	ranks.Run(t, 2, func(t *testing.T) {
		values, err := os.ReadFile(file)
		require.NoError(t, err)
		unbroken, resumed := newLoader(t), newLoader(t)
		require.NoError(t, resumed.LoadState(torch.State{Values: values}))
		epochOf(t, unbroken)
		require.Equal(t, epochOf(t, unbroken)[3:], epochOf(t, resumed))
		require.Equal(t, epochOf(t, unbroken), epochOf(t, resumed))
	})
}

// The events include each epoch's end, where a program evaluates or steps a schedule.
func TestSaveAtEveryPosition(t *testing.T) {
	samples := 0
	for rank := range 2 {
		run := func(from *torch.State) (events []string, states []torch.State) {
			loader := data.NewLoader(numbers(8, nil), data.Config{BatchSize: 2, Shuffle: true, Workers: rank, Rank: rank, WorldSize: 2})
			if from != nil {
				require.NoError(t, loader.LoadState(*from))
			}
			for loader.Epoch() < 3 {
				for batch, err := range loader.Batches(t.Context()) {
					require.NoError(t, err)
					events = append(events, fmt.Sprint(loader.Epoch(), batch))
					states = append(states, stateOf(t, loader))
					if from == nil {
						samples += len(batch)
					}
				}
				events = append(events, "end")
				states = append(states, stateOf(t, loader))
			}
			return events, states
		}
		want, states := run(nil)
		require.Len(t, states, 9)
		for i, state := range states {
			rest, _ := run(&state)
			require.Equal(t, want, slices.Concat(want[:i+1], rest), "saved after event %d", i)
		}
	}
	require.Equal(t, 24, samples)
}

func TestResumeReadsOnlyWhatIsLeft(t *testing.T) {
	for _, prefetch := range []int{0, 1, 8} {
		config := data.Config{BatchSize: 2, Shuffle: true, Workers: min(prefetch, 2), Prefetch: prefetch}
		j := newJob(numbers(1000, nil), 2, config)
		used := flatten(j.windows(t, 1, 200))
		var log reads
		rest := flatten(newJob(numbers(1000, &log), 2, config).load(t, j.save(t)).windows(t, 1, all))
		require.Len(t, rest, 200)
		require.Equal(t, sorted(rest), log.sorted())
		require.Equal(t, span(0, 1000), sorted(append(used, rest...)))
	}
}

func TestResumeAtAnotherWorldSize(t *testing.T) {
	config := data.Config{BatchSize: 2, Shuffle: true}
	j := newJob(numbers(24, nil), 2, config)
	used := flatten(j.windows(t, 1, 2))
	rest := flatten(newJob(numbers(24, nil), 1, config).load(t, j.save(t)).windows(t, 1, all))
	require.Len(t, rest, 16)
	require.Equal(t, span(0, 24), sorted(append(used, rest...)))
}

func TestAnyStopsDeliverEachSampleOnce(t *testing.T) {
	property := func(t *rapid.T) {
		n, seed := rapid.IntRange(1, 60).Draw(t, "n"), rapid.Uint64().Draw(t, "seed")
		kind := rapid.SampledFrom([]string{"padded", "unpadded", "stream", "seeking stream"}).Draw(t, "kind")
		orderOf := func(epoch int) []int {
			order, _ := data.RandomSampler{N: n}.Indices(seed, epoch, 0)
			return order
		}
		source, config := numbers(n, nil), data.Config{Seed: &seed, Shuffle: true, Unpadded: kind == "unpadded"}
		if kind == "stream" || kind == "seeking stream" {
			source = streamOf(data.ByLoader, kind != "stream", nil, func(p data.Pass) []int { return orderOf(p.Epoch) })
			config.Shuffle = false
		}

		var j job[[]int]
		for epoch := range 2 {
			var got []int
			padding := 0
			for j == nil || j[0].Epoch() == epoch {
				if j == nil || rapid.Bool().Draw(t, "restart") {
					config.BatchSize = rapid.IntRange(1, 6).Draw(t, "batch")
					config.Workers = rapid.IntRange(0, 2).Draw(t, "workers")
					next := newJob(source, rapid.IntRange(1, 5).Draw(t, "world"), config)
					if j != nil {
						next.load(t, j.save(t))
					}
					j = next
				}
				if left := n - len(got); kind == "padded" && left > 0 {
					padding = (len(j) - left%len(j)) % len(j)
				}
				got = append(got, flatten(j.windows(t, rapid.IntRange(1, 3).Draw(t, "window"), rapid.IntRange(1, 4).Draw(t, "stop")))...)
			}
			require.Len(t, got, n+padding)
			require.Equal(t, span(0, n), sorted(got[:n]))
			require.Equal(t, orderOf(epoch), got[:n])
		}
	}
	if flag.Lookup("rapid.seed").Value.String() == "0" { // the same cases each run, unless asked for others
		require.NoError(t, flag.Set("rapid.seed", "1"))
		require.NoError(t, flag.Set("rapid.checks", "500"))
	}
	rapid.Check(t, property)
}

func TestSeekLastsOneEpoch(t *testing.T) {
	var log reads
	loader := data.NewLoader(numbers(6, &log), data.Config{BatchSize: 4})
	require.NoError(t, loader.Seek(2, 5))
	require.Equal(t, [][]int{{5}}, epochOf(t, loader))
	require.Equal(t, []int{5}, log.sorted())
	require.Equal(t, 3, loader.Epoch())
	require.Equal(t, [][]int{{0, 1, 2, 3}, {4, 5}}, epochOf(t, loader))

	assert.ErrorContains(t, loader.Seek(0, 7), "cannot start at sample 7 of an epoch that has 6")
	assert.ErrorContains(t, loader.Seek(-1, 0), "no sample 0 of epoch -1")
	require.Equal(t, 4, loader.Epoch())
}

func TestRollBackInsideALoop(t *testing.T) {
	for _, workers := range []int{0, 2} {
		loader := data.NewLoader(numbers(4, nil), data.Config{BatchSize: 1, Workers: workers})
		var got []int
		var saved torch.State
		for batch, err := range loader.Batches(t.Context()) {
			require.NoError(t, err)
			switch got = append(got, batch...); len(got) {
			case 1:
				saved = stateOf(t, loader)
			case 4:
				require.NoError(t, loader.LoadState(saved))
			}
		}
		require.Equal(t, []int{0, 1, 2, 3, 1, 2, 3}, got)
		require.Equal(t, 1, loader.Epoch())
	}
}

func TestLoadStateRefuses(t *testing.T) {
	config := data.Config{BatchSize: 2, Shuffle: true}
	j := newJob(numbers(10, nil), 1, config)
	j.windows(t, 1, 2)
	midway := j.save(t)[0]
	j.windows(t, 1, all)
	between := j.save(t)[0]

	for want, loader := range map[string]*data.Loader[[]int]{
		"seed 42, not 7":                 data.NewLoader(numbers(10, nil), data.Config{BatchSize: 2, Shuffle: true, Seed: new(uint64(7))}),
		"had 10 samples, and now has 11": data.NewLoader(numbers(11, nil), config),
		"another order":                  data.NewLoader(numbers(10, nil), data.Config{BatchSize: 2}),
		"this one reads a stream":        data.NewLoader(streamOf(data.ByLoader, false, nil, nil), data.Config{BatchSize: 2}),
	} {
		before := stateOf(t, loader)
		assert.ErrorContains(t, loader.LoadState(midway), want)
		require.Equal(t, before, stateOf(t, loader))
		require.NoError(t, loader.LoadState(between), "between epochs nothing can be lost")
		require.Equal(t, 1, loader.Epoch())
	}

	loader := data.NewLoader(numbers(10, nil), data.Config{BatchSize: 2})
	for _, values := range []string{
		``, `null`, `{}`, `{"lr": 1}`, `{"kind": "dataset", "epoch": -1}`, `{"kind": "dataset", "sample": 3}`,
		`{"kind": "dataset", "sample": 11, "begun": true, "seed": 42, "length": 10}`,
	} {
		assert.Error(t, loader.LoadState(torch.State{Values: []byte(values)}), values)
	}
	require.Len(t, epochOf(t, loader), 5)
}
