package torch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
)

var (
	startProfiler = native.NewFunc("profiler.start")
	stopProfiler  = native.NewFunc("profiler.stop")
	annotate      = native.NewFunc("profiler.annotate")

	profiling sync.Mutex
)

// Profile runs f under libtorch's profiler, and writes a Chrome trace to w, for Perfetto or
// chrome://tracing. The trace has the calling goroutine's operators and backward passes, with their
// input shapes. A process can take one profile at a time. If f panics, nothing is written.
func Profile(w io.Writer, f func()) error {
	if err := profile(w, f); err != nil {
		return fmt.Errorf("profiling: %w", err)
	}
	return nil
}

func profile(w io.Writer, f func()) error {
	if w == nil || f == nil {
		return errors.New("the writer or the function is nil")
	}
	if err := native.Load(); err != nil {
		return err
	}
	if !profiling.TryLock() {
		return errors.New("another profile is being taken")
	}
	defer profiling.Unlock()
	dir, err := os.MkdirTemp("", "gallop-profile-") // libtorch writes only to a path
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	path := filepath.Join(dir, "trace.json")
	native.Pinned(func() {
		if _, err = startProfiler.Try(); err == nil {
			defer func() { _, err = stopProfiler.Try(path) }()
			f()
		}
	})
	if err != nil {
		return err
	}
	trace, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("libtorch wrote no trace: %w", err)
	}
	defer func() { _ = trace.Close() }()
	_, err = io.Copy(w, trace)
	return err
}

// Annotate runs f, which appears in a [Profile] as a span with this name.
func Annotate(name string, f func()) { native.Guarded(annotate, f, name) }
