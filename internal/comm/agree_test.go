package comm_test

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
)

var groupStatus = native.NewFunc("dist.status")

func collectivesSoFar(g *comm.Group) int { return groupStatus.Call(g.Object()).Int(2) }

func TestAgreeShowsTheFirstDifference(t *testing.T) {
	a, b, c := comm.Fact{Subject: "a", Value: "1"}, comm.Fact{Subject: "b", Value: "2"}, comm.Fact{Subject: "c"}
	cases := []struct {
		last []comm.Fact // the other ranks have a and b
		want string
	}{
		{[]comm.Fact{a, {Subject: "b", Value: "3"}}, "b is 2 on rank 0 but 3 on rank 2"},
		{nil, "rank 0 has a but rank 2 does not"},
		{[]comm.Fact{b}, "rank 0 has a but rank 2 does not"},
		{[]comm.Fact{a, b, c}, "rank 2 has c but rank 0 does not"},
		{[]comm.Fact{a, c, b}, "rank 2 has c but rank 0 does not"},
		{[]comm.Fact{a, c}, "rank 0 has b where rank 2 has c"},
		{[]comm.Fact{b, a}, "rank 0 has a where rank 2 has b"},
	}
	ranks.Run(t, 3, func(t *testing.T) {
		g := (*comm.Group)(ranks.Group(t))
		for _, c := range cases {
			facts := []comm.Fact{a, b}
			if g.Rank() == 2 {
				facts = c.last
			}
			err := g.Agree(t.Context(), facts, nil)
			require.ErrorIs(t, err, comm.ErrDiffer)
			assert.EqualError(t, err, "the ranks differ: "+c.want)
		}
		before := collectivesSoFar(g)
		require.NoError(t, g.Agree(t.Context(), []comm.Fact{a, b}, nil))
		assert.Equal(t, 1, collectivesSoFar(g)-before)
	})
}

func TestAgreeSharesAProblemWithItsKind(t *testing.T) {
	ranks.Run(t, 3, func(t *testing.T) {
		world := (*comm.Group)(ranks.Group(t))
		problems := []error{nil, fmt.Errorf("reading: %w", fs.ErrNotExist), errors.New("out of cheese")}
		mine := problems[world.Rank()]
		differing := []comm.Fact{{Subject: fmt.Sprint(world.Rank())}}

		err := world.Agree(t.Context(), differing, mine, fs.ErrPermission, fs.ErrNotExist)
		if mine != nil {
			assert.Same(t, mine, err)
		} else {
			assert.EqualError(t, err, "on rank 1: reading: file does not exist")
			assert.ErrorIs(t, err, fs.ErrNotExist)
			assert.NotErrorIs(t, err, fs.ErrPermission)
		}

		pair, err := world.Subgroup(t.Context(), []int{0, 2})
		require.NoError(t, err)
		defer pair.Close()
		if pair != nil {
			err := pair.Agree(t.Context(), nil, mine, fs.ErrNotExist)
			assert.EqualError(t, err, []string{"on rank 2: out of cheese", "out of cheese"}[pair.Rank()])
			assert.NotErrorIs(t, err, fs.ErrNotExist)
		}
	})
}
