package rng_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/rng"
)

func drawsOn(t *testing.T, states *rng.States, key string) (got []float64) {
	require.NoError(t, rng.Branch(states, key, true, func() { got = draws(rng.Default()) }))
	return got
}

func TestBranch(t *testing.T) {
	var first, second []float64
	require.NoError(t, rng.Branch(rng.NewStates(1, "a"), "a", true, func() {
		first, second = draws(rng.Default()), draws(rng.Default())
	}))

	for name, use := range map[string]func(*rng.States){
		"returns": func(s *rng.States) { require.Equal(t, first, drawsOn(t, s, "a")) },
		"panics": func(s *rng.States) {
			require.PanicsWithValue(t, "boom", func() {
				_ = rng.Branch(s, "a", true, func() { draws(rng.Default()); panic("boom") })
			})
		},
		"nests": func(s *rng.States) {
			require.NoError(t, rng.Branch(s, "a", true, func() {
				require.NotEqual(t, first, drawsOn(t, s, "b"))
				require.Equal(t, first, draws(rng.Default()))
			}))
		},
	} {
		states, outer := rng.NewStates(1, "b", "a"), rng.Capture()
		use(states)
		require.True(t, outer == rng.Capture(), "%s: the outer state is back", name)
		require.Equal(t, second, drawsOn(t, states, "a"), "%s: the stream kept its progress", name)
	}
	require.NotEqual(t, first, drawsOn(t, rng.NewStates(2, "a"), "a"))
}

func TestDisabledBranch(t *testing.T) {
	states := rng.NewStates(1, "a")
	rng.Seed(9)
	want := rng.New(9)
	require.NoError(t, rng.Branch(states, "a", false, func() { require.Equal(t, draws(want), draws(rng.Default())) }))
	require.Equal(t, draws(want), draws(rng.Default()))
	require.Equal(t, drawsOn(t, rng.NewStates(1, "a"), "a"), drawsOn(t, states, "a"))
}

func TestStatesResume(t *testing.T) {
	states, resumed := rng.NewStates(1, "a", "b"), rng.NewStates(2, "a", "b")
	drawsOn(t, states, "a")
	saved, err := states.State()
	require.NoError(t, err)
	require.NoError(t, resumed.LoadState(saved))
	for _, key := range []string{"a", "b"} {
		require.Equal(t, drawsOn(t, states, key), drawsOn(t, resumed, key))
	}

	a, err := states.Get("a")
	require.NoError(t, err)
	require.NoError(t, states.Set("b", a))
	require.Equal(t, drawsOn(t, states, "a"), drawsOn(t, states, "b"))
}

func TestStatesRefuse(t *testing.T) {
	states := rng.NewStates(1, "b", "a")
	before, err := states.State()
	require.NoError(t, err)
	other, err := rng.NewStates(1, "a", "c").State()
	require.NoError(t, err)
	never := func() { t.Error("the body ran") }

	_, err = states.Get("c")
	assert.ErrorContains(t, err, `no random stream "c": the keys are ["a" "b"]`)
	assert.ErrorContains(t, states.Set("c", rng.Capture()), `no random stream "c"`)
	assert.ErrorContains(t, states.Set("a", rng.State{}), "not a random state")
	assert.ErrorContains(t, states.LoadState(other), `are ["a" "c"], but these are ["a" "b"]`)
	assert.ErrorContains(t, rng.Branch(states, "c", true, never), `no random stream "c"`)
	assert.ErrorContains(t, rng.Branch(nil, "a", true, never), "NewStates")
	require.NoError(t, rng.Branch(states, "a", true, func() {
		assert.ErrorContains(t, rng.Branch(states, "a", true, never), "in use")
		_, err := states.State()
		assert.ErrorContains(t, err, "in use")
	}))

	after, err := states.State()
	require.NoError(t, err)
	require.Equal(t, before, after)
	require.Equal(t, []string{"a", "b"}, states.Keys())
}
