package checkpoint_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/torch"
)

func rewrite(t *testing.T, path string, change func([]byte) []byte) {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, change(content), 0o644))
}

func TestDamageIsNamedAndPassedOver(t *testing.T) {
	harms := map[string]func(*testing.T, string){
		"missing":   func(t *testing.T, path string) { require.NoError(t, os.Remove(path)) },
		"emptied":   func(t *testing.T, path string) { rewrite(t, path, func([]byte) []byte { return nil }) },
		"truncated": func(t *testing.T, path string) { rewrite(t, path, func(b []byte) []byte { return b[:len(b)-1] }) },
		"longer":    func(t *testing.T, path string) { rewrite(t, path, func(b []byte) []byte { return append(b, ' ') }) },
		"flipped": func(t *testing.T, path string) {
			rewrite(t, path, func(b []byte) []byte { b[len(b)-1] ^= 1; return b })
		},
	}
	for _, file := range []string{"manifest.json", "model.safetensors", "count.json"} {
		for name, harm := range harms {
			t.Run(file+" "+name, func(t *testing.T) {
				dir := saved(t, 1, 2)
				newest, oldest := filepath.Join(dir, "step-00000002", file), filepath.Join(dir, "step-00000001", file)
				harm(t, newest)
				var log strings.Builder
				store := open(t, alone(t), dir, logTo(&log))
				requireResumes(t, store, 1)
				require.Contains(t, log.String(), newest)

				reports, err := checkpoint.Verify(t.Context(), dir)
				require.NoError(t, err)
				require.ErrorContains(t, reports[0].Err, newest)
				require.NoError(t, reports[1].Err)

				harm(t, oldest)
				r := newRun(-1)
				_, err = store.Resume(t.Context(), r.state())
				require.ErrorIs(t, err, checkpoint.ErrDamaged)
				require.ErrorContains(t, err, newest)
				require.ErrorContains(t, err, oldest)
				r.require(t, -1)
			})
		}
	}
}

func TestNoFlippedByteGoesUnnoticed(t *testing.T) {
	g, dir := alone(t), filepath.Join(saved(t, 1), "step-00000001")
	for _, file := range []string{"manifest.json", "model.safetensors", "count.json"} {
		path := filepath.Join(dir, file)
		whole, err := os.ReadFile(path)
		require.NoError(t, err)
		for i := range whole {
			rewrite(t, path, func([]byte) []byte { b := bytes.Clone(whole); b[i] ^= 1; return b })
			_, err := checkpoint.Load(t.Context(), g, dir, newRun(0).state())
			require.ErrorIs(t, err, checkpoint.ErrDamaged, "byte %d", i)
			require.ErrorContains(t, err, path)
		}
		require.NoError(t, os.WriteFile(path, whole, 0o644))
	}
}

// meddler runs a function when it is loaded, which is after all files have been checked.
type meddler func()

func (meddler) State() (torch.State, error)   { return torch.State{Values: []byte("0")}, nil }
func (m meddler) LoadState(torch.State) error { m(); return nil }

func TestDamageAfterTheCheckIsNeverLoadedInSilence(t *testing.T) {
	const size = 5 << 20 // large enough to be read twice
	dir := t.TempDir()
	file := filepath.Join(dir, "step-00000001", "model.safetensors")
	store := open(t, alone(t), dir)
	state := newRunOfSize(1, size).state()
	state["meddler"] = meddler(func() {})
	require.NoError(t, store.Save(t.Context(), 1, state, noScore))

	flip := func() { rewrite(t, file, func(b []byte) []byte { b[len(b)/2] ^= 1; return b }) }
	r := newRunOfSize(-1, size)
	state = r.state()
	state["meddler"] = meddler(flip)
	_, err := store.Resume(t.Context(), state)
	require.ErrorIs(t, err, checkpoint.ErrDamaged)
	require.ErrorContains(t, err, file+" does not match its checksum; the state is partly loaded")

	flip()
	state["meddler"] = meddler(func() {})
	_, err = store.Resume(t.Context(), state)
	require.NoError(t, err)
	r.require(t, 1)
}

func TestADamagedCheckpointNeverDisplacesAWholeOne(t *testing.T) {
	dir := saved(t, 1, 4)
	require.NoError(t, os.Remove(filepath.Join(dir, "step-00000004", "count.json")))
	store := open(t, alone(t), dir, checkpoint.Keep(2), logTo(new(strings.Builder)))
	requireResumes(t, store, 1)
	for _, c := range []struct {
		step int
		want string
	}{{2, "1 2 4"}, {5, "2 4 5"}, {6, "5 6"}} {
		save(t, store, c.step)
		require.Equal(t, c.want, listing(t, dir))
	}
}

func withVersion(manifest []byte, version int) []byte {
	return bytes.Replace(manifest, []byte(`"version": 2`), fmt.Appendf(nil, `"version": %d`, version), 1)
}

func TestANewerFormatIsRefusedAndNotPassedOver(t *testing.T) {
	for name, later := range map[string]func([]byte) []byte{
		"sealed as today": func(b []byte) []byte {
			body := withVersion(b[:bytes.LastIndex(b, []byte(`  "sha256"`))], 3)
			return fmt.Appendf(body, "  \"sha256\": \"%x\"\n}\n", sha256.Sum256(body))
		},
		"with no seal": func([]byte) []byte { return []byte(`{"format": "gallop-checkpoint", "version": 3}`) },
	} {
		t.Run(name, func(t *testing.T) {
			dir := saved(t, 1, 2)
			rewrite(t, filepath.Join(dir, "step-00000002", "manifest.json"), later)
			_, err := open(t, alone(t), dir).Resume(t.Context(), newRun(0).state())
			require.ErrorIs(t, err, checkpoint.ErrNewerFormat)
			require.ErrorContains(t, err, "upgrade Gallop")
		})
	}
}

func TestAFlippedDigitInTheVersionIsDamage(t *testing.T) {
	for _, version := range []int{0, 1, 3, 6, 9} {
		dir, log := saved(t, 1, 2), new(strings.Builder)
		rewrite(t, filepath.Join(dir, "step-00000002", "manifest.json"), func(b []byte) []byte { return withVersion(b, version) })
		requireResumes(t, open(t, alone(t), dir, logTo(log)), 1)
		require.Contains(t, log.String(), "does not match its own checksum")
	}

	released, err := os.ReadFile("../testdata/checkpoint-v1/step-00000005/manifest.json")
	require.NoError(t, err)
	dir := saved(t, 1)
	rewrite(t, filepath.Join(dir, "step-00000001", "manifest.json"), func([]byte) []byte {
		return bytes.Replace(released, []byte(`"version": 1`), []byte(`"version": 5`), 1)
	})
	_, err = open(t, alone(t), dir).Resume(t.Context(), newRun(0).state())
	require.ErrorIs(t, err, checkpoint.ErrDamaged)
}

// A save or a prune that was killed leaves a marker, and a folder in any state short of whole.
func TestWhatAKilledSaveLeftIsIgnoredAndCleared(t *testing.T) {
	dir := saved(t, 1, 2, 3)
	for _, step := range []string{"1", "2", "3", "4"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "step-0000000"+step+".incomplete"), nil, 0o644))
	}
	for _, step := range []string{"1", "3"} {
		require.NoError(t, os.Remove(filepath.Join(dir, "step-0000000"+step, "manifest.json")))
	}
	var log strings.Builder
	store := open(t, alone(t), dir, logTo(&log))
	requireResumes(t, store, 2)
	require.Empty(t, log.String())
	save(t, store, 3)
	require.Equal(t, "2 3", listing(t, dir))
}
