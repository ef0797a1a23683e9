package combinations

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

// tolerances are shares of how far training has moved a tensor, against a reference in float32. Each is a few times its
// format's rounding: 2⁻¹¹ for fp16, 2⁻⁸ for bf16, and 2⁻³ for fp8's gradients.
var tolerances = map[amp.Precision]float64{amp.Float32: 1e-4, amp.Float16: 0.005, amp.BFloat16: 0.04, amp.Float8: 0.25}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// results lists a leg's files of weights, but for its checkpoints.
func results(t *testing.T, l leg) (names []string) {
	t.Helper()
	for _, pattern := range []string{"*.safetensors", "*/*.safetensors"} {
		paths, err := filepath.Glob(l.path(pattern))
		require.NoError(t, err)
		for _, path := range paths {
			names = append(names, strings.TrimPrefix(path, l.Dir))
		}
	}
	require.NotEmpty(t, names)
	return names
}

func requireSameBytes(t *testing.T, want, got leg) {
	t.Helper()
	require.Equal(t, results(t, want), results(t, got))
	for _, name := range results(t, want) {
		require.True(t, read(t, want.path(name)) == read(t, got.path(name)), "%s differs from the unbroken run's", name)
	}
}

// savedKeys returns those of the model in a leg's last checkpoint.
func savedKeys(t *testing.T, l leg) []string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "model.safetensors")
	_, err := checkpoint.Merge(t.Context(), l.path("run"), "model", path)
	require.NoError(t, err)
	tensors, err := weights.Load(t.Context(), path)
	require.NoError(t, err)
	return slices.Sorted(maps.Keys(tensors))
}

// A reference is the plain program's results, before and after training.
type reference struct{ before, after leg }

// requireClose also requires a narrow precision to have left its mark.
func (r reference) requireClose(t *testing.T, got leg) {
	t.Helper()
	require.Equal(t, results(t, r.after), results(t, got))
	precision := got.Features.precision()
	worst, where := 0.0, ""
	for _, name := range results(t, got) {
		for key, share := range r.deviations(t, got, name) {
			if !(share <= worst) {
				worst, where = share, key+" in "+name
			}
			require.LessOrEqual(t, worst, tolerances[precision], where)
		}
	}
	t.Logf("%v: %.2g at %s", precision, worst, where)
	if precision != amp.Float32 {
		require.Greater(t, worst, tolerances[precision]/50, "it has not computed in %v", precision)
	}
	// Clipping would hide gradients that are all too large by one factor.
	want := norms(t, r.after)
	for update, norm := range norms(t, got) {
		assert.InEpsilon(t, want[update], norm, tolerances[precision], "the norm of update %d", update)
	}
}

// deviations returns each tensor's distance from the reference, as a share of how far that has moved.
func (r reference) deviations(t *testing.T, got leg, name string) map[string]float64 {
	load := func(l leg) map[string]*torch.Tensor {
		tensors, err := weights.Load(t.Context(), l.path(name))
		require.NoError(t, err)
		return tensors
	}
	distance := func(a, b *torch.Tensor) float64 {
		return a.To(torch.Float64).Sub(b.To(torch.Float64)).LinalgVectorNorm().Item()
	}
	shares := map[string]float64{}
	torch.Scope(func() {
		before, after, own := load(r.before), load(r.after), load(got)
		require.Equal(t, slices.Sorted(maps.Keys(after)), slices.Sorted(maps.Keys(own)), name)
		for key, want := range after {
			require.Equal(t, want.Shape(), own[key].Shape(), key)
			// Of a smaller move than this, float32's own rounding of the tensor would be over the tolerance.
			least := 1e-2 * want.To(torch.Float64).LinalgVectorNorm().Item()
			if moved := distance(before[key], want); moved > 0 {
				shares[key] = distance(own[key], want) / max(moved, least)
			} else {
				require.True(t, want.Equal(own[key]), "%s in %s is frozen, and has changed", key, name)
			}
		}
	})
	require.NotEmpty(t, shares, "training has not changed %s", name)
	return shares
}

// norms returns the norm of the gradients in each update that was applied.
func norms(t *testing.T, l leg) map[int]float64 {
	t.Helper()
	all := map[int]float64{}
	for line := range strings.Lines(read(t, l.path("metrics.jsonl"))) {
		var metrics struct {
			Step int
			Norm float64
		}
		require.NoError(t, json.Unmarshal([]byte(line), &metrics))
		all[metrics.Step] = metrics.Norm
	}
	require.Contains(t, all, l.Until)
	return all
}

// starts returns the update after which each call of train went on.
func starts(t *testing.T, l leg) (updates []int) {
	t.Helper()
	for _, match := range regexp.MustCompile(`msg=starting.* after=(\d+)`).FindAllStringSubmatch(read(t, l.path("log")), -1) {
		update, err := strconv.Atoi(match[1])
		require.NoError(t, err)
		updates = append(updates, update)
	}
	return updates
}
