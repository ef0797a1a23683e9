package checkpoint_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
)

// smallDisk gives dir room for 1 MiB, and returns a function that makes it read-only. Root, whom
// permissions do not bind, mounts a real file system in the rank's own namespace.
func smallDisk(t *testing.T, dir string) (protect func()) {
	t.Helper()
	if os.Geteuid() != 0 {
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: 1 << 20}))
		t.Cleanup(func() { _ = os.Chmod(dir, 0o755) })
		return func() { require.NoError(t, os.Chmod(dir, 0o555)) }
	}
	require.NoError(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	return func() {
		require.NoError(t, syscall.Mount(dir, dir, "", syscall.MS_BIND, ""))
		require.NoError(t, syscall.Mount("", dir, "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	}
}

func ownMounts(_ int, cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	}
}

func TestAFullOrReadOnlyDiskHarmsNoCheckpoint(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		g, protect := ranks.Group(t), func() {}
		if g.Rank() == 0 {
			protect = smallDisk(t, dir)
		}
		requireOnly := func(want string) {
			if g.Rank() == 0 {
				require.Equal(t, want, listing(t, dir))
			}
		}
		large, file := newRunOfSize(2, 1<<20).state(), filepath.Join(dir, "step-00000002", "model.safetensors")

		store := open(t, g, dir, checkpoint.Keep(1))
		save(t, store, 1)
		require.ErrorContains(t, store.Save(t.Context(), 2, large, noScore), file)
		requireOnly("1")
		require.NoError(t, store.Close())

		store = open(t, g, dir, checkpoint.Keep(1), checkpoint.InBackground())
		requireResumes(t, store, 1)
		require.NoError(t, store.Save(t.Context(), 2, large, noScore))
		require.ErrorContains(t, store.Wait(t.Context()), file)
		requireResumes(t, store, 1)
		save(t, store, 2)
		require.NoError(t, store.Wait(t.Context()))

		protect()
		save(t, store, 3)
		require.ErrorContains(t, store.Wait(t.Context()), filepath.Join(dir, "step-00000003"))
		requireResumes(t, store, 2)
		requireOnly("2")
	}, ranks.Command(ownMounts))
}

// fatal kills its process when it is asked for its state.
type fatal struct{ checkpoint.Stateful }

func (fatal) State() (torch.State, error) {
	return torch.State{}, syscall.Kill(os.Getpid(), syscall.SIGKILL)
}

func TestARankDiesDuringASave(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		g := ranks.Group(t)
		store, state := open(t, g, dir), newRun(2).state()
		save(t, store, 1)
		if g.Rank() == 1 {
			state["count"] = fatal{}
		}
		require.ErrorContains(t, store.Save(t.Context(), 2, state, noScore), "rank 1")
	}, ranks.Dies(1))
	ranks.Run(t, 2, func(t *testing.T) { // rank 0 dies this time, with the lock
		g := ranks.Group(t)
		store := open(t, g, dir)
		requireResumes(t, store, 1)
		save(t, store, 2)
		require.NoError(t, g.Barrier(t.Context()))
		if g.Rank() == 0 {
			_, _ = fatal{}.State()
		}
	}, ranks.Dies(0))
	requireResumes(t, open(t, alone(t), dir), 2)
}
