package home

import (
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// UseFile is in each runtime that `gallop setup` installs. Its time is that of the last use, and
// running programs share a lock on it.
const UseFile = "in-use"

// Hold keeps `gallop setup` from removing the runtime in dir while this process lives. It does its
// best and no more, since a runtime may be read-only or built by hand.
func Hold(dir string) {
	name := filepath.Join(dir, UseFile)
	// A bare descriptor, because a finalizer would close an os.File.
	if fd, err := syscall.Open(name, syscall.O_RDONLY|syscall.O_CLOEXEC, 0); err == nil {
		_ = syscall.Flock(fd, syscall.LOCK_SH|syscall.LOCK_NB)
		_ = os.Chtimes(name, time.Time{}, time.Now())
	}
}
