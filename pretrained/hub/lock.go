package hub

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	lockPoll   = 50 * time.Millisecond
	heartbeat  = 500 * time.Millisecond
	noticeWait = 5 * time.Second // before saying why nothing happens
)

// tryFlock is a variable so that tests can play file systems that they cannot mount.
var tryFlock = func(file *os.File) error { return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) }

// lockBlob waits while another process, in Go or Python, downloads the blob. The kernel ends the
// lock with its holder. The lock only saves bandwidth, so the caller goes on without it where there
// are no locks, or if the holder gives no sign of life for the timeout, as when it was suspended.
func lockBlob(ctx context.Context, path, blob string, timeout time.Duration, what string) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	held, err := awaitLock(ctx, file, blob, max(timeout, 6*heartbeat), what)
	if !held {
		_ = file.Close()
		return func() {}, err
	}
	// The holder may rightly write nothing for a while: it waits to try again, or checks the hash.
	beating, stop := context.WithCancel(ctx)
	var beats sync.WaitGroup
	beats.Go(func() {
		for sleep(beating, heartbeat) == nil {
			_, _ = file.WriteAt([]byte{'\n'}, 0) // unlike setting its time, this needs no ownership
		}
	})
	return func() {
		stop()
		beats.Wait()
		_ = file.Close()
	}, nil
}

func awaitLock(ctx context.Context, file *os.File, blob string, timeout time.Duration, what string) (held bool, err error) {
	start := time.Now()
	looked, changed := start, start
	seen := ""
	notice := sync.OnceFunc(func() { slog.Info("hub: waiting for another process to download", "file", what) })
	for {
		err := tryFlock(file)
		if !errors.Is(err, syscall.EWOULDBLOCK) && !errors.Is(err, syscall.EACCES) {
			return err == nil, nil
		}
		if time.Since(looked) > heartbeat {
			looked = time.Now()
			if isFile(blob) {
				return false, nil
			}
			if signs := signsOfLife(file, blob); signs != seen {
				seen, changed = signs, looked
			}
			if looked.Sub(changed) > timeout {
				slog.Warn("hub: the process that was downloading has stalled, so this one takes over", "file", what, "lock", file.Name())
				return false, nil
			}
		}
		if time.Since(start) > noticeWait {
			notice()
		}
		if err := sleep(ctx, lockPoll); err != nil {
			return false, err
		}
	}
}

// signsOfLife returns a text that changes with the holder's heartbeat. Python has none, so the text
// also changes as a partial file grows, whose name there has a random part.
func signsOfLife(lock *os.File, blob string) string {
	var signs strings.Builder
	add := func(info os.FileInfo, err error) {
		if err == nil {
			fmt.Fprintln(&signs, info.Size(), info.ModTime().UnixNano())
		}
	}
	add(lock.Stat())
	entries, _ := os.ReadDir(filepath.Dir(blob))
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), filepath.Base(blob)) {
			add(entry.Info())
		}
	}
	return signs.String()
}
