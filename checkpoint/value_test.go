package checkpoint_test

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/track"
)

// carry saves from, and resumes into to.
func carry[T any](t *testing.T, from, to *T) {
	t.Helper()
	store := open(t, alone(t), t.TempDir())
	require.NoError(t, store.Save(t.Context(), 1, checkpoint.State{"v": checkpoint.Value(from)}, noScore))
	_, err := store.Resume(t.Context(), checkpoint.State{"v": checkpoint.Value(to)})
	require.NoError(t, err)
}

func TestAValueMayStartAtInfinity(t *testing.T) {
	for _, want := range []float64{0.25, math.Inf(1), math.Inf(-1), math.NaN()} {
		best, narrow := math.Inf(1), float32(7)
		carry(t, &want, &best)
		carry(t, new(float32(want)), &narrow)
		require.Equal(t, fmt.Sprint(want, want), fmt.Sprint(best, narrow))
	}

	type progress struct{ Best float64 }
	got := progress{math.Inf(1)}
	carry(t, &progress{0.25}, &got)
	require.Equal(t, progress{0.25}, got)

	var log strings.Builder
	_, err := open(t, alone(t), t.TempDir(), logTo(&log)).Resume(t.Context(), checkpoint.State{"best": checkpoint.Value(&progress{math.Inf(1)})})
	require.NoError(t, err)
	require.Contains(t, log.String(), "until this value changes")

	r, best := newRunOfSize(-1, 7), progress{math.Inf(1)}
	store := open(t, alone(t), t.TempDir())
	require.NoError(t, store.Save(t.Context(), 1, checkpoint.State{"best": checkpoint.Value(&got), "model": &newRun(1).model}, noScore))
	_, err = store.Resume(t.Context(), checkpoint.State{"best": checkpoint.Value(&best), "model": &r.model})
	require.ErrorContains(t, err, `loading "model"`)
	require.Equal(t, progress{math.Inf(1)}, best, "it is put back")
}

func TestLoadingAValueLeavesAloneWhatWasNotSaved(t *testing.T) {
	type settings struct {
		Env     *track.Environment
		Counts  map[string]int
		Note    string `json:",omitempty"`
		At      time.Time
		Skipped int `json:"-"`
		cache   int
	}
	env := func(key track.Secret, region string) *track.Environment {
		return &track.Environment{AWS: track.AWS{SecretAccessKey: key, Region: region}, Extra: map[string]track.Secret{"TOKEN": key}}
	}
	at := time.Unix(1e9, 0).UTC()
	got := settings{env("new", "west"), map[string]int{"b": 2}, "stale", time.Now(), 3, 4}
	carry(t, &settings{env("old", "east"), map[string]int{"a": 1}, "", at, 1, 2}, &got)
	require.Equal(t, settings{env("new", "east"), map[string]int{"a": 1}, "", at, 3, 4}, got)
}

func TestAValueOfWhichNothingWouldBeSavedIsRefused(t *testing.T) {
	hidden := struct{ best, patience int }{1, 2}
	err := open(t, alone(t), t.TempDir()).Save(t.Context(), 1, checkpoint.State{"v": checkpoint.Value(&hidden)}, noScore)
	require.ErrorContains(t, err, "no exported field")
}
