package data_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

func sourceOf(n int, get func(ctx context.Context, index int) error) data.Source[[]int] {
	return data.FromDataset[[]int](dataset[int]{n, func(ctx context.Context, i int, _ *rand.Rand) (int, error) {
		return i, get(ctx, i)
	}}, nil)
}

func TestLeavingEarlyLeaksNothing(t *testing.T) {
	source := data.FromDataset[*torch.Tensor](dataset[*torch.Tensor]{1000, func(_ context.Context, i int, _ *rand.Rand) (*torch.Tensor, error) {
		return torch.Full([]int{3}, i).AddScalar(1), nil
	}}, nil)
	for _, workers := range []int{0, 1, 4} {
		native.Collect()
		goroutines, live := goleak.IgnoreCurrent(), torch.LiveTensors()
		loader := data.NewLoader(source, data.Config{BatchSize: 2, Workers: workers, Prefetch: 4})
		var kept *torch.Tensor
		steps := 0
		for batch, err := range loader.Batches(t.Context()) {
			require.NoError(t, err)
			if workers == 0 {
				goleak.VerifyNone(t, goroutines)
			}
			if steps++; steps == 1 {
				kept = batch
				continue
			}
			batch.Free()
			if steps == 11 {
				require.Equal(t, []int{1, 1, 1, 2, 2, 2}, torch.ToSlice[int](kept))
				kept.Free()
				kept.Free()
				require.ErrorContains(t, torch.Try(func() { kept.Sum() }), "use of a freed tensor")
				break
			}
		}
		require.Equal(t, live, torch.LiveTensors())
		goleak.VerifyNone(t, goroutines)
	}
}

func TestBatchesHaveHandlesOfTheirOwn(t *testing.T) {
	type node struct {
		X    *torch.Tensor
		Self *node
	}
	cached := torch.Arange(2)
	source := data.FromDataset(data.Slice[int]{0, 1, 2}, func([]int) (*node, error) {
		cycle := &node{}
		cycle.Self = cycle
		return &node{cached, cycle}, nil
	})
	for _, workers := range []int{0, 2} {
		var kept *node
		torch.Scope(func() {
			kept = job[*node]{data.NewLoader(source, data.Config{BatchSize: 1, Workers: workers})}.windows(t, 1, 1)[0][0][0]
		})
		require.Equal(t, []int{0, 1}, torch.ToSlice[int](kept.X))
		kept.X.Free()
		require.Equal(t, []int{0, 1}, torch.ToSlice[int](cached))
	}

	_, err := drain(t.Context(), data.NewLoader(data.FromDataset(data.Slice[int]{0}, func([]int) (*node, error) {
		cycle := &node{X: cached}
		cycle.Self = cycle
		return cycle, nil
	}), data.Config{BatchSize: 1}))
	require.ErrorContains(t, err, "holds tensors and contains itself")

	var kept []*torch.Tensor
	torch.Scope(func() { kept = epochOf(t, data.NewLoader(data.FromTensors(cached), data.Config{BatchSize: 2})) })
	require.Equal(t, []int{0, 1}, torch.ToSlice[int](kept[0]), "a batch outlives the loop's scope")
}

func TestWorkersKeepOrderAndBounds(t *testing.T) {
	for _, c := range []struct {
		config        data.Config
		atOnce, ahead int64
	}{
		{data.Config{Prefetch: 8}, 1, 0},
		{data.Config{Workers: 3}, 3, 6},
		{data.Config{Workers: 3, Prefetch: 1}, 1, 1},
		{data.Config{Workers: 2, Prefetch: 8}, 2, 8},
		{data.Config{Workers: 8, LocalSize: 4}, 8, 16},
		{data.Config{Workers: 8, LocalSize: 4, ShareWorkers: true}, 2, 4},
		{data.Config{Workers: 2, LocalSize: 4, ShareWorkers: true}, 1, 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			var started, atOnce atomic.Int64
			begin := time.Now()
			c.config.BatchSize = 1
			loader := data.NewLoader(sourceOf(30, func(_ context.Context, i int) error {
				started.Add(1)
				if time.Since(begin) == 0 {
					atOnce.Add(1)
				}
				time.Sleep(time.Duration(30-i) * time.Second) // later samples finish first
				return nil
			}), c.config)
			var got []int
			for batch, err := range loader.Batches(t.Context()) {
				require.NoError(t, err)
				got = append(got, batch...)
				time.Sleep(time.Hour)
				require.Equal(t, min(30, int64(len(got))+c.ahead), started.Load(), c)
			}
			require.Equal(t, span(0, 30), got)
			require.Equal(t, c.atOnce, atOnce.Load(), c)
		})
	}
}

func TestFailureNamesTheSampleAndLosesNone(t *testing.T) {
	missing := errors.New("no such file")
	for want, fail := range map[string]func() error{
		"no such file":       func() error { return missing },
		"panic: boom":        func() error { panic("boom") },
		"prefetch_test.go":   func() error { return []error{}[len(missing.Error())] },
		"cannot be multipli": func() error { torch.Ones([]int{1, 2}).MatMul(torch.Ones([]int{3, 1})); return nil },
	} {
		for _, workers := range []int{0, 3} {
			broken := true
			loader := data.NewLoader(sourceOf(40, func(_ context.Context, i int) error {
				if broken && i == 17 {
					return fail()
				}
				return nil
			}), data.Config{BatchSize: 2, Shuffle: true, Workers: workers})
			var got []int
			var errs []error
			for window, err := range loader.Windows(t.Context(), 3) {
				got = append(got, slices.Concat(window...)...)
				if err != nil {
					errs = append(errs, err)
				}
			}
			require.Len(t, errs, 1)
			var sample *data.SampleError
			require.ErrorAs(t, errs[0], &sample)
			require.Equal(t, 17, sample.Index)
			assert.ErrorContains(t, errs[0], want)
			require.Equal(t, want == "no such file", errors.Is(errs[0], missing))

			broken = false
			require.Equal(t, span(0, 40), sorted(append(got, slices.Concat(epochOf(t, loader)...)...)))
		}
	}
}

func TestCollateFailures(t *testing.T) {
	samples, err := data.Subset(data.Slice[[]int]{{1}, {2}, {3}, {4, 5}}, span(0, 4))
	require.NoError(t, err)
	for want, collate := range map[string]func([][]int) (*torch.Tensor, error){
		"loading sample 3: row 1 of the batch: the value has shape [2]": nil,
		"collating samples [0 1]: panic: boom":                          func([][]int) (*torch.Tensor, error) { panic("boom") },
		"runtime.Goexit":                                                func([][]int) (*torch.Tensor, error) { runtime.Goexit(); return nil, nil },
	} {
		_, err := drain(t.Context(), data.NewLoader(data.FromDataset(samples, collate), data.Config{BatchSize: 2, Workers: 1}))
		assert.ErrorContains(t, err, want)
	}
}

func TestPanicInTheLoopPassesThrough(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for _, source := range []data.Source[[]int]{numbers(50, nil), shards(false, nil, 50)} {
		for _, workers := range []int{0, 2} {
			loader := data.NewLoader(source, data.Config{BatchSize: 1, Workers: workers})
			require.PanicsWithValue(t, "mine", func() {
				for range loader.Batches(t.Context()) {
					panic("mine")
				}
			})
			require.Len(t, epochOf(t, loader), 49)
		}
	}
}

func TestCancellingEndsTheLoop(t *testing.T) {
	for name, c := range map[string]struct {
		workers int
		wait    func(context.Context)
	}{
		"no workers":                    {0, func(ctx context.Context) { <-ctx.Done() }},
		"workers":                       {2, func(ctx context.Context) { <-ctx.Done() }},
		"a sample that ignores context": {2, func(context.Context) { time.Sleep(time.Hour) }},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			start := time.Now()
			_, err := drain(ctx, data.NewLoader(sourceOf(9, func(ctx context.Context, _ int) error {
				c.wait(ctx)
				return nil
			}), data.Config{BatchSize: 2, Workers: c.workers}))
			require.ErrorIs(t, err, context.DeadlineExceeded, name)
			require.Less(t, time.Since(start), 10*time.Second, name)
			time.Sleep(2 * time.Hour) // synctest fails if a goroutine is left after this
		})
	}
}

func TestWorkersUseOneThread(t *testing.T) {
	torch.WithThreads(2, func() {
		source := data.FromDataset(data.Slice[int]{0}, func([]int) (int, error) { return torch.Threads(), nil })
		require.Equal(t, []int{1}, epochOf(t, data.NewLoader(source, data.Config{BatchSize: 1, Workers: 1})))
		require.Equal(t, 2, torch.Threads())
	})
}
