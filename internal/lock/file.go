package lock

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// lockPatience lets a job that has just been killed finish dying.
const lockPatience = 3 * time.Second

// diskLock is a flock and a lease. The kernel ends the flock with its process, so a restarted job need
// not wait. But a network file system may keep each node's flocks to itself, and nothing says that it
// does, so it is the lease that keeps other nodes out.
type diskLock struct {
	file  *os.File
	terms leaseTerms
	lease *lease // nil while it cannot be written
}

func lockDisk(ctx context.Context, path string, terms leaseTerms) (*diskLock, error) {
	file, err := flock(ctx, path)
	if err != nil {
		return nil, err
	}
	terms.scope = scopeOf(file)
	l := &diskLock{file: file, terms: terms}
	if err := l.takeLease(ctx); err != nil {
		l.Release()
		return nil, err
	}
	return l, nil
}

// takeLease puts up with a disk that is full, from which a job must still be able to resume.
func (l *diskLock) takeLease(ctx context.Context) (err error) {
	l.lease, err = l.terms.take(ctx)
	if errors.Is(err, ErrInUse) || ctx.Err() != nil {
		return err
	}
	return nil
}

// scopeOf names the processes that a flock on file is sure to keep out: those of this boot of this
// kernel, on this mount. It is "" if there are none, as where flock succeeds and does nothing.
func scopeOf(file *os.File) string {
	probe, err := os.OpenFile(file.Name(), os.O_RDWR, 0)
	if err != nil {
		return ""
	}
	defer probe.Close()
	var stat syscall.Stat_t
	if !errors.Is(tryFlock(probe), syscall.EWOULDBLOCK) || syscall.Fstat(int(file.Fd()), &stat) != nil {
		return ""
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil { // not Linux
		host, _ := os.Hostname()
		boot = []byte(host)
	}
	return fmt.Sprintf("%s:%d", bytes.TrimSpace(boot), stat.Dev)
}

// tryFlock is a variable so that tests can play file systems that they cannot mount.
var tryFlock = func(file *os.File) error { return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) }

func flock(ctx context.Context, path string) (*os.File, error) {
	dir, _ := filepath.Split(path)
	if err := os.MkdirAll(dir+".", 0o755); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(lockPatience); ; {
		err = tryFlock(file)
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			break
		}
		if time.Now().After(deadline) {
			holder, _ := os.ReadFile(path)
			err = inUse(holder)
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

// Check takes anew whichever of the two has been deleted, as by a cleaner of scratch space.
func (l *diskLock) Check(ctx context.Context) error {
	if err := l.checkFile(ctx); err != nil {
		return err
	}
	if l.lease != nil {
		if err := l.lease.Check(ctx); !errors.Is(err, errLeaseGone) {
			return err
		}
		l.lease.Release()
	}
	return l.takeLease(ctx)
}

func (l *diskLock) checkFile(ctx context.Context) error {
	named, err := os.Stat(l.file.Name())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if held, err := l.file.Stat(); err == nil && named != nil && os.SameFile(held, named) {
		return nil
	}
	file, err := flock(ctx, l.file.Name())
	if err == nil {
		_ = l.file.Close()
		l.file = file
	}
	return err
}

func (l *diskLock) Release() {
	if l.lease != nil {
		l.lease.Release()
	}
	_ = l.file.Close()
}
