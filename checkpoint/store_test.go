package checkpoint_test

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

var noScore = math.NaN()

// run is a model with tied weights and a counter, all of which hold one number.
type run struct {
	model struct{ A, B *torch.Tensor }
	count int
}

func newRun(value int) *run { return newRunOfSize(value, 6) }

func newRunOfSize(value, size int) *run {
	r := &run{count: value}
	r.model.A = torch.Full([]int{size}, float64(value))
	r.model.B = r.model.A
	return r
}

func (r *run) state() checkpoint.State {
	return checkpoint.State{"model": &r.model, "count": checkpoint.Value(&r.count)}
}

func (r *run) require(t *testing.T, value int) {
	t.Helper()
	require.Equal(t, []float64{float64(value), float64(value), float64(value)},
		[]float64{float64(r.count), r.model.A.Min().Item(), r.model.B.Max().Item()})
}

func alone(t *testing.T) *dist.Group {
	t.Helper()
	g, err := dist.Init(t.Context(), dist.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = g.Close() })
	return g
}

func open(t *testing.T, g *dist.Group, location string, options ...checkpoint.Option) *checkpoint.Store {
	t.Helper()
	store, err := checkpoint.Open(t.Context(), g, location, options...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func save(t *testing.T, store *checkpoint.Store, steps ...int) {
	t.Helper()
	for _, step := range steps {
		require.NoError(t, store.Save(t.Context(), step, newRun(step).state(), noScore))
	}
}

// saved returns a folder with a checkpoint of each step.
func saved(t *testing.T, steps ...int) string {
	t.Helper()
	dir := t.TempDir()
	store := open(t, alone(t), dir)
	save(t, store, steps...)
	require.NoError(t, store.Close())
	return dir
}

func requireResumes(t *testing.T, store *checkpoint.Store, step int) {
	t.Helper()
	r := newRun(-1)
	info, err := store.Resume(t.Context(), r.state())
	require.NoError(t, err)
	require.Equal(t, step, info.Step)
	r.require(t, step)
}

func listing(t *testing.T, dir string) string {
	t.Helper()
	names, err := fs.Glob(os.DirFS(dir), "step-*")
	require.NoError(t, err)
	return strings.ReplaceAll(strings.Join(names, " "), "step-0000000", "")
}

func logTo(text *strings.Builder) checkpoint.Option {
	return checkpoint.Logger(slog.New(slog.NewTextHandler(text, nil)))
}

func TestAnEmptyFolderIsAFreshStart(t *testing.T) {
	r, dir := newRun(5), filepath.Join(t.TempDir(), "new")
	info, err := open(t, alone(t), dir).Resume(t.Context(), r.state())
	require.NoError(t, err)
	require.Nil(t, info)
	r.require(t, 5)
	_, err = checkpoint.Load(t.Context(), alone(t), dir, r.state())
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestPruning(t *testing.T) {
	scores := []float64{3, 0, noScore, 9, noScore, 4}
	for want, options := range map[string][]checkpoint.Option{
		"4 5 6":       nil,
		"6":           {checkpoint.Keep(1), checkpoint.InBackground()},
		"1 2 3 4 5 6": {checkpoint.Keep(0)},
		"2 5 6":       {checkpoint.Keep(2), checkpoint.KeepBest(checkpoint.Lowest)},
		"4 6":         {checkpoint.Keep(1), checkpoint.KeepBest(checkpoint.Highest)},
	} {
		dir := t.TempDir()
		for i, score := range scores { // a new job each time: the best is found on disk
			store := open(t, alone(t), dir, options...)
			_, err := store.Resume(t.Context(), newRun(0).state())
			require.NoError(t, err)
			require.NoError(t, store.Save(t.Context(), i+1, newRun(i+1).state(), score))
			require.NoError(t, store.Close())
		}
		require.Equal(t, want, listing(t, dir))
	}
}

func TestSavingAStepAgainReplacesItAndKeepsItsScore(t *testing.T) {
	dir := t.TempDir()
	store := open(t, alone(t), dir)
	save(t, store, 1)
	require.NoError(t, store.Save(t.Context(), 2, newRun(7).state(), 0))
	save(t, store, 2)
	require.Equal(t, "1 2-2", listing(t, dir))
	requireResumes(t, store, 2)
	info, err := checkpoint.Load(t.Context(), alone(t), filepath.Join(dir, "step-00000002-2"), newRun(0).state())
	require.NoError(t, err)
	require.Equal(t, new(0.0), info.Score)
}

func TestDue(t *testing.T) {
	store := open(t, alone(t), t.TempDir(), checkpoint.Every(3))
	var due []int
	for step := range 10 {
		if store.Due(step) {
			due = append(due, step)
			save(t, store, step)
		}
	}
	require.Equal(t, []int{3, 6, 9}, due)
	timed := open(t, alone(t), t.TempDir(), checkpoint.Interval(time.Nanosecond))
	require.Equal(t, []bool{false, true}, []bool{timed.Due(0), timed.Due(1)})
}

func TestRefusals(t *testing.T) {
	g, dir := alone(t), saved(t, 4)
	store := open(t, g, dir)
	require.True(t, store.Due(1), "so that the run is refused at once")
	require.ErrorContains(t, store.Save(t.Context(), 9, newRun(9).state(), noScore), "another run's checkpoints")
	requireResumes(t, store, 4)
	require.ErrorContains(t, store.Save(t.Context(), 3, newRun(3).state(), noScore), "has step 4 already")
	freed := newRun(1)
	freed.model.A.Free()
	for want, state := range map[string]checkpoint.State{
		`"../up" cannot name`:    {"../up": checkpoint.Value(new(1))},
		`"manifest" cannot name`: {"manifest": checkpoint.Value(new(1))},
		"checkpoint.Value":       {"n": new(1)},
		"neither a model":        {"n": nil},
		"NaN":                    {"n": checkpoint.Value(&[]float64{noScore})},
		"freed tensor":           freed.state(),
	} {
		require.ErrorContains(t, store.Save(t.Context(), 5, state, noScore), want)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, store.Save(cancelled, 5, newRun(5).state(), noScore), context.Canceled)
	require.Equal(t, "4", listing(t, dir))

	for want, location := range map[string]string{"no folder or URL": "", "that is one checkpoint": filepath.Join(dir, "step-00000004")} {
		_, err := checkpoint.Open(t.Context(), g, location)
		require.ErrorContains(t, err, want)
	}
	_, err := checkpoint.Open(t.Context(), g, t.TempDir(), checkpoint.Keep(-1))
	require.ErrorContains(t, err, "Keep(-1)")
}

func TestLoadIsStrictAndAllOrNothing(t *testing.T) {
	store := open(t, alone(t), saved(t, 4))
	r := newRunOfSize(-1, 7) // count, which loads first, fits
	_, err := store.Resume(t.Context(), r.state())
	require.ErrorContains(t, err, `loading "model"`)
	require.ErrorContains(t, err, "[7]")
	r.require(t, -1)

	_, err = store.Resume(t.Context(), checkpoint.State{"model": &r.model, "other": checkpoint.Value(new(1))})
	require.ErrorContains(t, err, `has the parts ["count" "model"], but the program asks for ["model" "other"]`)
	require.ErrorContains(t, store.Save(t.Context(), 5, r.state(), noScore), "another run's checkpoints")
}

func TestBackgroundSaveTakesACopyAndLeaksNothing(t *testing.T) {
	store := open(t, alone(t), t.TempDir(), checkpoint.InBackground())
	torch.Scope(func() {
		r := newRunOfSize(3, 4<<20)
		before := torch.LiveBytes()
		require.NoError(t, store.Save(t.Context(), 3, r.state(), noScore))
		r.model.A.FillScalarInPlace(99)
		require.NoError(t, store.Wait(t.Context()))
		require.LessOrEqual(t, torch.LiveBytes(), before)
		_, err := store.Resume(t.Context(), r.state())
		require.NoError(t, err)
		r.require(t, 3)
	})
}

func TestPythonReadsACheckpointWithSafetensorsAlone(t *testing.T) {
	py := oracle.Run(t, `
		import hashlib, json, pathlib
		from safetensors.torch import load_file
		dir = pathlib.Path(dir)
		lines = (dir / "manifest.json").read_bytes().splitlines(keepends=True)
		manifest = json.loads(b"".join(lines))
		assert manifest["sha256"] == hashlib.sha256(b"".join(lines[:-2])).hexdigest()
		assert manifest["parts"]["model"]["tensors"]["sha256"] == hashlib.sha256((dir / "model.safetensors").read_bytes()).hexdigest()
		assert (manifest["step"], json.loads((dir / "count.json").read_text())) == (4, 4)`,
		oracle.Vars{"dir": filepath.Join(saved(t, 4), "step-00000004")})
	oracle.Equal(t, newRun(4).model.A, py.Tensor(`load_file(dir / "model.safetensors")["a"]`))
}

// picky fails to load on one rank.
type picky struct {
	checkpoint.Stateful
	refuse *bool
}

func (p picky) LoadState(state torch.State) error {
	if *p.refuse {
		*p.refuse = false
		return errors.New("not today")
	}
	return p.Stateful.LoadState(state)
}

func TestRanksAgreeAndResumeAtAnotherWorldSize(t *testing.T) {
	dir := ranks.Dir(t)
	state := func(shared, own *run, refuse bool) checkpoint.State {
		return checkpoint.State{
			"model": &shared.model, "own": checkpoint.PerRank(&own.model), "own_count": checkpoint.PerRank(checkpoint.Value(&own.count)),
			"zzz": picky{checkpoint.Value(&shared.count), &refuse},
		}
	}
	// Only rank 0 can reach the folder.
	place := func(g *dist.Group) string { return []string{dir, "/dev/null/a", "/dev/null/b"}[g.Rank()] }
	ranks.Run(t, 2, func(t *testing.T) {
		g := ranks.Group(t)
		store := open(t, g, place(g))
		mine := state(newRun(5), newRun(10+g.Rank()), false)
		require.ErrorContains(t, store.Save(t.Context(), 5+g.Rank(), mine, noScore), "rank 1 has step 6")
		require.NoError(t, store.Save(t.Context(), 5, mine, noScore))
		_, err := checkpoint.Open(t.Context(), g, place(g))
		require.ErrorIs(t, err, checkpoint.ErrInUse)
	})
	ranks.Run(t, 3, func(t *testing.T) {
		g := ranks.Group(t)
		store, shared, own := open(t, g, place(g)), newRun(-1), newRun(-2)
		_, err := store.Resume(t.Context(), state(shared, own, g.Rank() == 2))
		require.ErrorContains(t, err, "not today")
		shared.require(t, -1)
		own.require(t, -2)

		info, err := store.Resume(t.Context(), state(shared, own, false))
		require.NoError(t, err)
		require.Equal(t, []any{5, 2, filepath.Join(dir, "step-00000005")}, []any{info.Step, info.WorldSize, info.Location})
		shared.require(t, 5)
		own.require(t, 10+g.Rank()%2)
	})
}

func TestAFreshRunLearnsAtOnceThatItCannotBeSaved(t *testing.T) {
	_, err := open(t, alone(t), t.TempDir()).Resume(t.Context(), checkpoint.State{"n": new(1)})
	require.ErrorContains(t, err, "checkpoint.Value")
}
