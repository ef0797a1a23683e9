package lock

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
)

func onDisk(t *testing.T, term time.Duration) (dir string, terms leaseTerms) {
	t.Helper()
	dir = t.TempDir()
	folder, err := storage.Open(t.Context(), dir)
	require.NoError(t, err)
	return dir, leaseTerms{folder: folder, dir: ".lease", term: term}
}

// die ends a job as SIGKILL does: its flock goes, and its lease stays.
func die(l *diskLock) {
	l.lease.stop()
	<-l.lease.done
	_ = l.file.Close()
}

// Where flock is local to a node, a job on another is a lease of another scope, and no flock.
func TestAJobOnAnotherNodeIsRefusedAlthoughFlockSucceeds(t *testing.T) {
	dir, terms := onDisk(t, 200*time.Millisecond)
	elsewhere := terms
	elsewhere.scope = "another boot:1"
	first, err := elsewhere.take(t.Context())
	require.NoError(t, err)
	patient := terms
	patient.term = 10 * time.Second
	_, err = lockDisk(t.Context(), filepath.Join(dir, ".lock"), patient)
	require.ErrorIs(t, err, ErrInUse)
	require.NoError(t, first.Check(t.Context()))

	first.stop()
	<-first.done
	second, err := lockDisk(t.Context(), filepath.Join(dir, ".lock"), terms)
	require.NoError(t, err, "once its lease has run out")
	defer second.Release()
	require.ErrorIs(t, first.Check(t.Context()), ErrInUse)
}

func TestAFlockThatDoesNothingLetsInNoSecondJob(t *testing.T) {
	working := tryFlock
	tryFlock = func(*os.File) error { return nil }
	defer func() { tryFlock = working }()
	dir, terms := onDisk(t, 200*time.Millisecond)
	first, err := lockDisk(t.Context(), filepath.Join(dir, ".lock"), terms)
	require.NoError(t, err)
	defer first.Release()
	terms.term = 10 * time.Second
	_, err = lockDisk(t.Context(), filepath.Join(dir, ".lock"), terms)
	require.ErrorIs(t, err, ErrInUse)
}

func TestAJobThatDiedOnThisNodeIsNotWaitedFor(t *testing.T) {
	dir, terms := onDisk(t, 24*time.Hour)
	first, err := lockDisk(t.Context(), filepath.Join(dir, ".lock"), terms)
	require.NoError(t, err)
	die(first)
	second, err := lockDisk(t.Context(), filepath.Join(dir, ".lock"), terms)
	require.NoError(t, err)
	defer second.Release()

	require.NoError(t, os.RemoveAll(dir))
	require.NoError(t, second.Check(t.Context()), "and what is deleted is made again")
	require.FileExists(t, filepath.Join(dir, ".lease", "1"))
}
