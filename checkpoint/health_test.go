package checkpoint_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var nan, inf = math.NaN(), math.Inf(1)

// patient has each kind of tensor, and some that are not finite by design.
type patient struct {
	Weight, Transitions *torch.Tensor
	RunningVar, Total   *torch.Tensor   `nn:",buffer"`
	Mask, Least, Last   *torch.Tensor   `nn:",buffer"`
	opt                 *optim.Standard `nn:"-"`
	best                float64
}

func newPatient(dtype torch.DType) *patient {
	of := func(values ...float64) *torch.Tensor { return torch.FromSlice(values).To(dtype) }
	p := &patient{
		Weight: nn.NewParameter(of(1, 2)), Transitions: nn.NewParameter(of(0, -inf)),
		RunningVar: of(1, 1), Total: of(0, 0), Mask: of(0, -inf), Least: of(inf, inf), Last: of(nan, nan), best: inf,
	}
	p.opt = optim.NewAdam(nn.Parameters(p), 0.125, optim.Eps(0.125))
	return p
}

func (p *patient) state() checkpoint.State {
	return checkpoint.State{"model": p, "opt": p.opt, "best": checkpoint.Value(&p.best)}
}

func (p *patient) train() {
	p.Weight.SetGrad(p.Weight.OnesLike())
	p.opt.Step()
}

// spoil sets the last element of one of the model's or the optimizer's tensors.
func (p *patient) spoil(t *testing.T, key string, value float64) {
	t.Helper()
	tensor := nn.StateDict(p)[key]
	if tensor == nil {
		state, err := p.opt.State()
		require.NoError(t, err)
		tensor = state.Tensors[key]
	}
	tensor.Detach().Select(0, -1).FillScalarInPlace(value)
}

// admitted returns a store that has seen a patient begin, and has saved it after a step.
func admitted(t *testing.T, dir string, dtype torch.DType, options ...checkpoint.Option) (*checkpoint.Store, *patient) {
	t.Helper()
	store, p := open(t, alone(t), dir, options...), newPatient(dtype)
	_, err := store.Resume(t.Context(), p.state())
	require.NoError(t, err)
	p.train()
	require.NoError(t, store.Save(t.Context(), 1, p.state(), 5))
	return store, p
}

// asReleased makes each manifest in a folder what the first release wrote, which has no verdict.
func asReleased(t *testing.T, dir string) {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(dir, "*", "manifest.json"))
	require.NoError(t, err)
	for _, path := range paths {
		rewrite(t, path, func(text []byte) []byte {
			var fields map[string]any
			require.NoError(t, json.Unmarshal(text, &fields))
			for _, key := range []string{"health", "changes", "sha256"} {
				delete(fields, key)
			}
			text, err := json.MarshalIndent(fields, "", "  ")
			require.NoError(t, err)
			body := strings.TrimSuffix(string(text), "\n}") + ",\n"
			return fmt.Appendf(nil, "%s  \"sha256\": \"%x\"\n}\n", body, sha256.Sum256([]byte(body)))
		})
	}
}

var poisons = []struct {
	key   string
	value float64
}{
	{"weight", nan}, {"weight", inf}, {"weight", -inf}, {"transitions", nan}, {"running_var", inf}, {"total", nan}, {"mask", nan},
	{"weight.exp_avg", nan}, {"weight.exp_avg_sq", inf},
}

func TestAPoisonedStateIsNotSaved(t *testing.T) {
	for i, poison := range poisons {
		dtype := []torch.DType{torch.Float32, torch.BFloat16, torch.Float16, torch.Float64}[i%4]
		dir := t.TempDir()
		store, p := admitted(t, dir, dtype, checkpoint.Keep(1), []checkpoint.Option{nil, checkpoint.InBackground()}[i%2])
		p.spoil(t, poison.key, poison.value)
		err := store.Save(t.Context(), 2, p.state(), noScore)
		require.ErrorIs(t, err, checkpoint.ErrNonFinite, poison)
		require.ErrorContains(t, err, fmt.Sprintf("%v in %q", poison.value, poison.key))
		require.Equal(t, "1", listing(t, dir))

		_, err = store.Resume(t.Context(), p.state())
		require.NoError(t, err, "a run may go back by itself")
		require.NoError(t, store.Save(t.Context(), 2, p.state(), noScore))
		p.spoil(t, poison.key, poison.value)
		require.ErrorIs(t, store.Save(t.Context(), 3, p.state(), noScore), checkpoint.ErrNonFinite, "which does not make the poison its design")
	}
}

func TestWhatIsNotFiniteByDesignStaysLegal(t *testing.T) {
	dir := t.TempDir()
	var log strings.Builder
	store, p := admitted(t, dir, torch.Float32, checkpoint.Keep(1), logTo(&log))
	for step, least := range []float64{3, inf} { // an observer that is reset
		p.Least.FillScalarInPlace(least)
		require.NoError(t, store.Save(t.Context(), step+2, p.state(), noScore))
	}
	require.Equal(t, "3", listing(t, dir))
	reports, err := checkpoint.Verify(t.Context(), dir)
	require.NoError(t, err)
	require.NoError(t, reports[0].Err)
	require.Empty(t, reports[0].Suspect)
	asReleased(t, dir)
	_, err = checkpoint.Load(t.Context(), alone(t), dir, newPatient(torch.Float32).state(), logTo(&log))
	require.NoError(t, err)

	mask := checkpoint.State{"mask": torch.FromSlice([]float64{0, -inf})}
	require.NoError(t, open(t, alone(t), t.TempDir(), logTo(&log)).Save(t.Context(), 7, mask, noScore), "nor does it need a Resume")
	require.Empty(t, log.String())
}

func TestANewInfinityInABufferIsSavedButDisplacesNothingSound(t *testing.T) {
	dir := t.TempDir()
	var log strings.Builder
	store, p := admitted(t, dir, torch.Float16, checkpoint.Keep(2), logTo(&log))
	p.spoil(t, "total", inf)
	for step := 2; step <= 5; step++ {
		require.NoError(t, store.Save(t.Context(), step, p.state(), noScore))
	}
	require.Equal(t, "1 4 5", listing(t, dir))
	require.Equal(t, 1, strings.Count(log.String(), `+Inf in \"total\"`))
	info, err := store.Resume(t.Context(), p.state())
	require.NoError(t, err)
	require.Equal(t, 5, info.Step)
	require.Contains(t, log.String(), "loading state that has turned non-finite")
	reports, err := checkpoint.Verify(t.Context(), dir)
	require.NoError(t, err)
	require.NoError(t, reports[0].Err)
	require.Equal(t, []string{`model has +Inf in "total"`, ""}, []string{reports[0].Suspect, reports[2].Suspect})
}

func TestAPoisonedCheckpointIsPassedOverAndOpensOnRequest(t *testing.T) {
	for _, released := range []bool{false, true} {
		for _, poison := range poisons {
			dir := t.TempDir()
			var log strings.Builder
			store, p := admitted(t, dir, torch.Float32, checkpoint.Keep(1), checkpoint.KeepBest(checkpoint.Lowest), checkpoint.AllowNonFinite(), logTo(&log))
			p.spoil(t, poison.key, poison.value)
			for step := 2; step <= 3; step++ {
				require.NoError(t, store.Save(t.Context(), step, p.state(), 0))
			}
			require.NoError(t, store.Close())
			require.Contains(t, log.String(), "saving state that has turned non-finite")
			require.Equal(t, "1 3", listing(t, dir))
			if released {
				asReleased(t, dir)
			}

			reports, err := checkpoint.Verify(t.Context(), dir)
			require.NoError(t, err)
			require.ErrorIs(t, reports[0].Err, checkpoint.ErrNonFinite, poison)
			require.ErrorContains(t, reports[0].Err, poison.key)
			require.Equal(t, released, reports[1].Err != nil, "without the program, only a verdict excuses the NaN in last")

			newest := filepath.Join(dir, "step-00000003")
			_, err = checkpoint.Load(t.Context(), alone(t), newest, newPatient(torch.Float32).state())
			require.ErrorIs(t, err, checkpoint.ErrNonFinite)
			require.ErrorContains(t, err, "checkpoint.AllowNonFinite")
			info, err := checkpoint.Load(t.Context(), alone(t), dir, newPatient(torch.Float32).state(), checkpoint.AllowNonFinite(), logTo(&log))
			require.NoError(t, err)
			require.Equal(t, 3, info.Step)
			require.Contains(t, log.String(), "loading state that has turned non-finite")

			store, p = open(t, alone(t), dir, checkpoint.Keep(1), checkpoint.KeepBest(checkpoint.Lowest), logTo(&log)), newPatient(torch.Float32)
			info, err = store.Resume(t.Context(), p.state())
			require.NoError(t, err)
			require.Equal(t, 1, info.Step)
			require.Contains(t, log.String(), "passing over a non-finite checkpoint")
			require.NoError(t, store.Save(t.Context(), 4, p.state(), 1))
			require.Equal(t, "4", listing(t, dir))
		}
	}
}

func TestAPoisonedStateNeverReplacesASoundOneOfItsStep(t *testing.T) {
	dir := t.TempDir()
	store, p := admitted(t, dir, torch.Float32, checkpoint.AllowNonFinite(), logTo(new(strings.Builder)))
	p.spoil(t, "weight", nan)
	require.NoError(t, store.Save(t.Context(), 1, p.state(), noScore))
	require.Equal(t, "1 1-2", listing(t, dir))
}

func TestPoisonOnOneRankStopsTheSaveOnAll(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		g, p := ranks.Group(t), newPatient(torch.Float32)
		store := open(t, g, dir)
		if g.Rank() == 1 {
			p.spoil(t, "running_var", nan)
		}
		for _, state := range []checkpoint.State{p.state(), {"model": checkpoint.PerRank(p)}} {
			err := store.Save(t.Context(), 1, state, noScore)
			require.ErrorIs(t, err, checkpoint.ErrNonFinite)
			require.ErrorContains(t, err, `model has NaN in "running_var" on rank 1`)
		}
	})
	require.Empty(t, listing(t, dir))
}

func TestAnOldCheckpointWarnsOfAFrozenParameterThatItTrained(t *testing.T) {
	dir := t.TempDir()
	admitted(t, dir, torch.Float32)
	asReleased(t, dir)
	var log strings.Builder
	p := newPatient(torch.Float32)
	nn.Freeze(p)
	_, err := checkpoint.Load(t.Context(), alone(t), dir, p.state(), logTo(&log))
	require.NoError(t, err)
	require.Contains(t, log.String(), "frozen now")
	require.Contains(t, log.String(), "parameter=weight")
}
