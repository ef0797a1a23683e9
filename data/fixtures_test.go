package data_test

import (
	"context"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
)

// dataset is n samples from a function.
type dataset[T any] struct {
	n   int
	get func(ctx context.Context, index int, random *rand.Rand) (T, error)
}

func (d dataset[T]) Len() int { return d.n }

func (d dataset[T]) Get(ctx context.Context, index int, random *rand.Rand) (T, error) {
	return d.get(ctx, index, random)
}

// reads records which samples were fetched. A nil one records nothing.
type reads struct {
	mu      sync.Mutex
	indices []int
}

func (r *reads) add(index int) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.indices = append(r.indices, index)
	}
}

func (r *reads) sorted() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return sorted(r.indices)
}

func sorted(values []int) []int { return slices.Sorted(slices.Values(values)) }

func span(from, to int) (values []int) {
	for i := from; i < to; i++ {
		values = append(values, i)
	}
	return values
}

// numbers is a dataset whose sample i is i.
func numbers(n int, log *reads) data.Source[[]int] {
	return data.FromDataset[[]int](dataset[int]{n, func(_ context.Context, i int, _ *rand.Rand) (int, error) {
		log.add(i)
		return i, nil
	}}, nil)
}

// streamOf gives each pass the values that shard chooses.
func streamOf(sharding data.Sharding, seeks bool, log *reads, shard func(data.Pass) []int) data.Source[[]int] {
	return data.FromStream[[]int](data.Stream[int]{
		Sharding: sharding,
		Seeks:    seeks,
		Read: func(_ context.Context, pass data.Pass) iter.Seq2[int, error] {
			return func(yield func(int, error) bool) {
				for _, value := range shard(pass)[pass.Start:] {
					log.add(value)
					if !yield(value, nil) {
						return
					}
				}
			}
		},
	}, nil)
}

// job is one loader for each rank.
type job[B any] []*data.Loader[B]

func newJob[B any](source data.Source[B], worldSize int, config data.Config) job[B] {
	j, asked := make(job[B], worldSize), make([]chan bool, worldSize*worldSize)
	for i := range asked {
		asked[i] = make(chan bool, 2)
	}
	for rank := range j {
		config.Rank, config.WorldSize = rank, worldSize
		config.AnyRank = func(_ context.Context, mine bool) (some bool, _ error) {
			for peer := range worldSize {
				asked[peer*worldSize+rank] <- mine
			}
			for peer := range worldSize {
				some = <-asked[rank*worldSize+peer] || some
			}
			return some, nil
		}
		j[rank] = data.NewLoader(source, config)
	}
	return j
}

const all = -1

// windows runs one loop on all ranks at once, leaves it after limit windows, and returns each rank's.
func (j job[B]) windows(t require.TestingT, size, limit int) [][][]B {
	got, errs := make([][][]B, len(j)), make([]error, len(j))
	var ranks sync.WaitGroup
	for rank, loader := range j {
		ranks.Go(func() {
			for window, err := range loader.Windows(context.Background(), size) {
				errs[rank] = err
				if got[rank] = append(got[rank], window); len(got[rank]) == limit {
					break
				}
			}
		})
	}
	ranks.Wait()
	for rank, err := range errs {
		require.NoError(t, err)
		require.Len(t, got[rank], len(got[0]), "every rank gets as many windows")
	}
	return got
}

// flatten puts the windows of all ranks back in the epoch's order.
func flatten[T any](windows [][][][]T) (values []T) {
	byRank := make([][]T, len(windows))
	for rank := range windows {
		byRank[rank] = slices.Concat(slices.Concat(windows[rank]...)...)
	}
	for i := 0; len(values) < len(slices.Concat(byRank...)); i++ {
		for _, shard := range byRank {
			if i < len(shard) {
				values = append(values, shard[i])
			}
		}
	}
	return values
}

// save returns each rank's state, having checked that they agree if they should.
func (j job[B]) save(t require.TestingT) []torch.State {
	states := make([]torch.State, len(j))
	for rank, loader := range j {
		states[rank] = stateOf(t, loader)
		if !loader.PerRank() {
			require.Equal(t, string(states[0].Values), string(states[rank].Values))
		}
	}
	return states
}

func (j job[B]) load(t require.TestingT, states []torch.State) job[B] {
	for rank, loader := range j {
		require.NoError(t, loader.LoadState(states[rank%len(states)]))
	}
	return j
}

func stateOf[B any](t require.TestingT, loader *data.Loader[B]) torch.State {
	state, err := loader.State()
	require.NoError(t, err)
	return state
}

// drain runs one loop to its end or its error.
func drain[B any](ctx context.Context, loader *data.Loader[B]) (batches []B, err error) {
	for batch, err := range loader.Batches(ctx) {
		if err != nil {
			return batches, err
		}
		batches = append(batches, batch)
	}
	return batches, nil
}

func epochOf[B any](t require.TestingT, loader *data.Loader[B]) []B {
	batches, err := drain(context.Background(), loader)
	require.NoError(t, err)
	return batches
}
