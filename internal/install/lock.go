package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// begin waits until no other set-up uses Home, and clears what an interrupted one left.
func (in *installer) begin(ctx context.Context) error {
	if err := in.acquire(ctx); err != nil {
		in.end()
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return fmt.Errorf("cannot install into %s (set GALLOP_HOME to a folder that you can write): %w", in.Home, err)
	}
	return nil
}

func (in *installer) acquire(ctx context.Context) (err error) {
	if err := os.MkdirAll(in.Home, 0o777); err != nil {
		return err
	}
	// Paths are compared with those of a libtorch, whose links are resolved too.
	if in.Home, err = filepath.EvalSymlinks(in.Home); err != nil {
		return err
	}
	lock, err := os.OpenFile(in.path("setup.lock"), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	if err := in.await(ctx, lock); err != nil {
		lock.Close()
		return err
	}
	in.lock = lock
	return errors.Join(os.RemoveAll(in.scratch()), os.MkdirAll(in.scratch("tmp"), 0o777))
}

func (in *installer) await(ctx context.Context, lock *os.File) error {
	for told := false; ; told = true {
		if err := tryLock(lock); !errors.Is(err, syscall.EWOULDBLOCK) {
			return err
		}
		if !told {
			in.say("Waiting for another set-up in %s to finish", in.Home)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(200 * time.Millisecond):
		}
	}
}

func tryLock(f *os.File) error { return syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) }

func (in *installer) end() {
	if in.log != nil {
		in.log.Close()
	}
	if in.lock != nil {
		_ = os.RemoveAll(in.scratch()) // else the next set-up does it
		// Closing is not enough: a compiler cache's daemon may have inherited the lock.
		_ = syscall.Flock(int(in.lock.Fd()), syscall.LOCK_UN)
		in.lock.Close()
	}
}

// scratch names a file that lasts only for this set-up. Its path is the same every time, which
// lets a compiler cache work.
func (in *installer) scratch(names ...string) string {
	return filepath.Join(append([]string{in.path("scratch")}, names...)...)
}
