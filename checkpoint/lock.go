package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gallop-ml/gallop/internal/storage"
)

// ErrInUse means that another job, which is still alive, is writing checkpoints to the same place.
var ErrInUse = errors.New("another job is using this folder")

// lock keeps other jobs out of a store for as long as this process lives.
type lock interface {
	// check fails if the lock has passed to another job.
	check(ctx context.Context) error
	release()
}

const (
	lockFile = ".lock"
	// lockPatience lets a job that has just been killed finish dying.
	lockPatience = 3 * time.Second
)

func acquire(ctx context.Context, folder storage.Folder, location string) (lock, error) {
	if dir, local := storage.LocalPath(location); local {
		// Some network file systems have no locks.
		if file, err := lockLocal(ctx, dir); err == nil {
			return &fileLock{dir, file}, nil
		} else if !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, syscall.ENOLCK) {
			return nil, err
		}
	}
	return takeLease(ctx, folder, defaultLeaseTerm)
}

func describeProcess() string {
	host, _ := os.Hostname()
	return fmt.Sprintf("process %d on %s", os.Getpid(), host)
}

// fileLock is released by the kernel when its process dies.
type fileLock struct {
	dir  string
	file *os.File
}

func lockLocal(ctx context.Context, dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, lockFile)
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(lockPatience); ; {
		err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			break
		}
		if time.Now().After(deadline) {
			holder, _ := os.ReadFile(path)
			err = fmt.Errorf("%w (%s): stop it, or choose another folder", ErrInUse, holder)
			break
		}
		if err = pause(ctx, 50*time.Millisecond); err != nil {
			break
		}
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	// Only for another job's message, so a full disk need not stop this one from resuming.
	_ = file.Truncate(0)
	_, _ = file.WriteString(describeProcess())
	return file, nil
}

// check locks the file anew if it has been deleted, since a lock on a deleted file keeps nobody out.
func (l *fileLock) check(ctx context.Context) error {
	named, err := os.Stat(l.file.Name())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if held, err := l.file.Stat(); err == nil && named != nil && os.SameFile(held, named) {
		return nil
	}
	file, err := lockLocal(ctx, l.dir)
	if err == nil {
		l.release()
		l.file = file
	}
	return err
}

func (l *fileLock) release() { _ = l.file.Close() }

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
