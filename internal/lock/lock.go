// Package lock keeps a second job out of a folder, on a disk or under a URL, for as long as the first
// one lives.
package lock

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/gallop-ml/gallop/internal/storage"
)

// ErrInUse means that another job, which is still alive, has the lock.
var ErrInUse = errors.New("another job is using this folder")

// Lock is a lock that this process holds.
type Lock interface {
	// Check fails if the lock has passed to another job.
	Check(ctx context.Context) error
	Release()
}

// Acquire takes a lock on a folder. Its files there are prefix+".lock" and prefix+".lease", so locks
// with different prefixes do not keep each other out.
func Acquire(ctx context.Context, folder storage.Folder, prefix string) (Lock, error) {
	terms := leaseTerms{folder: folder, dir: prefix + ".lease", term: defaultLeaseTerm}
	if dir, local := storage.LocalPath(folder.Location("")); local {
		held, err := lockDisk(ctx, storage.Join(dir, prefix+".lock"), terms)
		if err == nil {
			return held, nil
		}
		// Some network file systems have no locks.
		if !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, syscall.ENOLCK) {
			return nil, err
		}
	}
	held, err := terms.take(ctx)
	if err != nil {
		return nil, err
	}
	return held, nil
}

func describeProcess() string {
	host, _ := os.Hostname()
	return fmt.Sprintf("process %d on %s", os.Getpid(), host)
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
