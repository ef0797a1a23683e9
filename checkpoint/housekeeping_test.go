package checkpoint_test

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/storage"
)

// hooked is a local folder that asks before each write or removal.
type hooked struct {
	storage.Folder
	before func(op, name string) error
}

func (h hooked) Write(ctx context.Context, name string, body func(io.Writer) error) error {
	if err := h.before("write", name); err != nil {
		return err
	}
	return h.Folder.Write(ctx, name, body)
}

func (h hooked) Remove(ctx context.Context, name string) error {
	if err := h.before("remove", name); err != nil {
		return err
	}
	return h.Folder.Remove(ctx, name)
}

// hook returns a URL for dir.
func hook(dir string, before func(op, name string) error) string {
	storage.Register("hooked", func(ctx context.Context, _ string) (storage.Folder, error) {
		folder, err := storage.Open(ctx, dir)
		return hooked{folder, before}, err
	})
	return "hooked://run"
}

// A bucket may forbid deleting, and NFS cannot remove a folder whose file a reader has open.
func TestWhatCannotBeRemovedDoesNotStopSaves(t *testing.T) {
	dir, stuck := t.TempDir(), true
	require.NoError(t, os.WriteFile(filepath.Join(dir, "step-00000002.incomplete"), nil, 0o644))
	var log strings.Builder
	store := open(t, alone(t), hook(dir, func(op, name string) error {
		if stuck && op == "remove" && strings.HasPrefix(name, "step-") {
			return fs.ErrPermission
		}
		return nil
	}), checkpoint.Keep(1), logTo(&log))
	save(t, store, 1, 2, 3)
	requireResumes(t, store, 3)
	require.Contains(t, log.String(), "permission denied")
	stuck = false
	save(t, store, 4)
	require.Equal(t, "4", listing(t, dir))
}

func TestAJobThatLosesItsLeaseWhileCommittingPrunesNothing(t *testing.T) {
	dir := t.TempDir()
	store := open(t, alone(t), hook(dir, func(op, name string) error {
		if op != "write" || name != path.Join("step-00000002", "manifest.json") {
			return nil
		}
		// The job was frozen here, and its successor has cleared away the unfinished save.
		require.NoError(t, os.WriteFile(filepath.Join(dir, ".lease", "2"), []byte("process 7"), 0o644))
		return os.RemoveAll(filepath.Join(dir, "step-00000002"))
	}), checkpoint.Keep(1), logTo(new(strings.Builder)))
	save(t, store, 1)
	require.ErrorIs(t, store.Save(t.Context(), 2, newRun(2).state(), noScore), checkpoint.ErrInUse)
	requireResumes(t, store, 1)
}

func TestALockFileThatIsDeletedLetsOnlyOneJobSave(t *testing.T) {
	dir := t.TempDir()
	first := open(t, alone(t), dir)
	require.NoError(t, os.Remove(filepath.Join(dir, ".lock"))) // as a cleaner of scratch space does
	save(t, first, 1)

	require.NoError(t, os.Remove(filepath.Join(dir, ".lock")), "the save made it again")
	second := open(t, alone(t), dir)
	requireResumes(t, second, 1)
	require.ErrorIs(t, first.Save(t.Context(), 2, newRun(2).state(), noScore), checkpoint.ErrInUse)
	save(t, second, 2)
}

func TestAMarkerLeftByAKilledJobDoesNotHideLaterDamage(t *testing.T) {
	dir := saved(t, 1)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "step-00000001.incomplete"), nil, 0o644))
	store := open(t, alone(t), dir)
	requireResumes(t, store, 1)
	require.NoError(t, os.Remove(filepath.Join(dir, "step-00000001", "manifest.json")))
	_, err := store.Resume(t.Context(), newRun(0).state())
	require.ErrorIs(t, err, checkpoint.ErrDamaged)
}
