package remote

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// chunk is the most bytes that must move within one wait.
const chunk = 256 << 10

func timeoutFromEnv() (time.Duration, error) {
	text := os.Getenv("GALLOP_TIMEOUT")
	if text == "" {
		return 5 * time.Minute, nil
	}
	limit, err := time.ParseDuration(text)
	if err != nil || limit <= 0 {
		return 0, fmt.Errorf("GALLOP_TIMEOUT=%q is not a positive duration such as 90s or 10m", text)
	}
	return limit, nil
}

// watchdog cancels a context when one wait for the server lasts too long. A deadline for the whole
// transfer would have to guess its size and the network's speed.
type watchdog struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timeout time.Duration
}

func watch(ctx context.Context, timeout time.Duration) *watchdog {
	ctx, cancel := context.WithCancelCause(ctx)
	return &watchdog{ctx, cancel, timeout}
}

func (w *watchdog) close() { w.cancel(nil) }

// wait runs f, which must obey w.ctx.
func (w *watchdog) wait(f func() error) error {
	timer := time.AfterFunc(w.timeout, func() {
		w.cancel(fmt.Errorf("the server was silent for %v (GALLOP_TIMEOUT sets this): %w", w.timeout, os.ErrDeadlineExceeded))
	})
	defer timer.Stop()
	err := f()
	if cause := context.Cause(w.ctx); err != nil && cause != nil {
		return cause
	}
	return err
}

type watchedWriter struct {
	*watchdog
	to io.Writer
}

func (w watchedWriter) Write(p []byte) (written int, err error) {
	for part := range slices.Chunk(p, chunk) {
		if err := w.wait(func() error { _, err := w.to.Write(part); return err }); err != nil {
			return written, err
		}
		written += len(part)
	}
	return written, nil
}
