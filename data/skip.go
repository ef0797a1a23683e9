package data

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
)

// FileError is what a dataset returns for a sample whose file it cannot read. [SkipBadFiles] passes over those.
type FileError struct {
	Path string
	Err  error
}

func (e *FileError) Error() string { return fmt.Sprintf("%s: %v", e.Path, e.Err) }

// Unwrap returns the cause.
func (e *FileError) Unwrap() error { return e.Err }

// Skipper is a dataset that takes another sample in place of one whose file cannot be read.
type Skipper[T any] struct {
	dataset Dataset[T]
	limit   int

	mutex   sync.Mutex
	skipped map[string]bool
}

// SkipBadFiles passes over up to limit different files, and warns of each through [slog.Default]. One more is an
// error, since a disk that has gone away must not leave a run training on the few files that remain.
//
// A sample that fails with a [*FileError] is replaced by one that its own source draws. So every batch stays full, the
// ranks stay in step, and a resumed run gets the same samples. An evaluation counts the replacements twice.
func SkipBadFiles[T any](dataset Dataset[T], limit int) *Skipper[T] {
	return &Skipper[T]{dataset: dataset, limit: limit, skipped: map[string]bool{}}
}

// Len implements [Dataset].
func (s *Skipper[T]) Len() int { return s.dataset.Len() }

// Get implements [Dataset].
func (s *Skipper[T]) Get(ctx context.Context, index int, random *rand.Rand) (sample T, err error) {
	// After the first draws it goes in order, so that it ends if no file is sound.
	const draws = 16
	for try := range draws + s.Len() {
		sample, err = s.dataset.Get(ctx, index, random)
		bad, isBad := errors.AsType[*FileError](err)
		if !isBad || ctx.Err() != nil {
			return sample, err
		}
		if !s.note(bad) {
			return sample, fmt.Errorf("%w; %d other files have been skipped, which is the limit", err, max(0, s.limit))
		}
		if try < draws && random != nil {
			index = random.IntN(s.Len())
		} else {
			index = (index + 1) % s.Len()
		}
	}
	return sample, fmt.Errorf("none of the %d samples can be read, such as %w", s.Len(), err)
}

// note reports whether the file is within the limit.
func (s *Skipper[T]) note(bad *FileError) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if !s.skipped[bad.Path] && len(s.skipped) < s.limit {
		s.skipped[bad.Path] = true
		slog.Warn("skipping a file that cannot be read", "error", bad, "skipped", len(s.skipped))
	}
	return s.skipped[bad.Path]
}

// Skipped returns the paths that this process has passed over, sorted.
func (s *Skipper[T]) Skipped() []string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Sorted(maps.Keys(s.skipped))
}
