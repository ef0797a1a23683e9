package hub

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strconv"
	"time"
)

const (
	maxAttempts = 6
	// maxAskedWait covers the hub's rate limits, which count in windows of five minutes.
	maxAskedWait = 6 * time.Minute
)

// firstPause doubles with each failure. It is a variable so that tests need not wait.
var firstPause = time.Second

// An outage is a failure of the network or the server, and says nothing about the model.
type outage struct {
	cause   error
	wait    time.Duration // that the server asked for
	lasting bool          // whether another attempt would fail too
}

func (o *outage) Error() string { return "the hub cannot be reached: " + o.cause.Error() }

// A retrier counts the failures in a row of one request.
type retrier struct {
	what     string
	failures int
}

// pause waits until it is time for another attempt, or returns the error to give up with.
func (r *retrier) pause(ctx context.Context, failure error) error {
	r.failures++
	var o *outage
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case !errors.As(failure, &o) || o.lasting:
		return failure
	case o.wait > maxAskedWait:
		return fmt.Errorf("%w, and asks for a wait of %v", failure, o.wait.Round(time.Second))
	case r.failures >= maxAttempts:
		return fmt.Errorf("after %d attempts, %w", r.failures, failure)
	}
	backoff := firstPause << (r.failures - 1)
	wait := max(o.wait, backoff/2) + rand.N(backoff/2) // at random, so that hosts do not return together
	slog.Warn("hub: trying again", "file", r.what, "in", wait.Round(time.Millisecond), "error", o.cause)
	return sleep(ctx, wait)
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// exhaustedLimit finds the seconds until a used-up quota returns, in a header such as
//
//	RateLimit: "resolvers";r=0;t=55
var exhaustedLimit = regexp.MustCompile(`;\s*r=0\s*;\s*t=(\d+)`)

func askedWait(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	if date, err := http.ParseTime(text); err == nil {
		return time.Until(date)
	}
	if match := exhaustedLimit.FindStringSubmatch(header.Get("RateLimit")); text == "" && match != nil {
		text = match[1]
	}
	seconds, _ := strconv.ParseUint(text, 10, 31) // zero if it is no number, and the largest if it is too large
	return time.Duration(seconds) * time.Second
}
