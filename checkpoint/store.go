package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/lock"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch/dist"
)

// ErrInUse means that another job, which is still alive, is writing checkpoints or metrics to the same
// place.
var ErrInUse = lock.ErrInUse

// Store is one job's folder of checkpoints. It is for one goroutine at a time.
type Store struct {
	config   Config
	group    *dist.Group
	address  string
	location string // the same without any password
	lastStep int    // that was saved or loaded
	lastTime time.Time
	closed   bool

	origins     origins
	lastVerdict finite.Verdict // of the last save

	folder     storage.Folder // other ranks than 0 open it when they first have shards to write
	writing    *job
	background *dist.Group // for the jobs in which all ranks write, while the run uses its own group

	// The rest is rank 0's alone.
	lock    lock.Lock
	foreign bool            // the folder has checkpoints that this job did not resume from
	bad     map[string]bool // folders that were found damaged or poisoned
}

// job is a save that is being written.
type job struct {
	done chan struct{}
	err  error
}

// Open takes the folder at a location for a job, making it if need be. It fails if a job that is
// still alive has it.
func Open(ctx context.Context, group *dist.Group, location string, options ...Option) (*Store, error) {
	group = forCheckpoints(group)
	s := &Store{group: group, address: location, location: storage.Redact(location), lastTime: time.Now(), origins: origins{}, bad: map[string]bool{}}
	var err error
	s.config, err = NewConfig(options...)
	if err == nil && group.Rank() == 0 {
		err = s.claim(ctx, location)
	}
	if err = agree(ctx, group, err); err != nil {
		return nil, errors.Join(fmt.Errorf("opening the checkpoints at %s: %w", s.location, err), s.Close())
	}
	return s, nil
}

func (s *Store) claim(ctx context.Context, location string) (err error) {
	if location == "" {
		return errors.New("no folder or URL was given")
	}
	if s.folder, err = storage.Open(ctx, location); err != nil {
		return err
	}
	dirs, err := checkpointsAt(ctx, s.folder)
	if err != nil {
		return err
	}
	if len(dirs) == 1 && dirs[0] == "" {
		return errors.New("that is one checkpoint: give the folder that holds it")
	}
	if s.lock, err = lock.Acquire(ctx, s.folder, ""); err != nil {
		return err
	}
	c, err := readCatalog(ctx, s.folder) // again: the last holder may have saved meanwhile
	s.foreign = len(c.committed) > 0
	// With its marker, a checkpoint that lost its manifest would pass for an unfinished one.
	_ = catalog{unmark: c.unmark}.clear(ctx, s.folder) // the next save tries again, and warns
	return err
}

// Due reports whether this rank wants a save after this many updates. It also does when the next
// save has an error to report, so that the run learns of it at once. Ranks may answer differently:
// save if any of them says so.
func (s *Store) Due(step int) bool {
	if s.foreign || s.writing != nil && s.writing.failed() {
		return true
	}
	return step > s.lastStep &&
		(s.config.Every > 0 && step/s.config.Every > s.lastStep/s.config.Every || s.config.Interval > 0 && time.Since(s.lastTime) >= s.config.Interval)
}

func (j *job) failed() bool {
	select {
	case <-j.done:
		return j.err != nil
	default:
		return false
	}
}

// Wait returns when the last save is on disk, with its error if that has not been reported.
func (s *Store) Wait(ctx context.Context) error {
	if s.closed {
		return fmt.Errorf("the checkpoints at %s are closed", s.location)
	}
	return agree(ctx, s.group, s.finish(ctx))
}

// finish waits for the save that is being written. If ctx ends first, the save goes on.
func (s *Store) finish(ctx context.Context) error {
	if s.writing == nil {
		return nil
	}
	select {
	case <-s.writing.done:
		defer func() { s.writing = nil }()
		return s.writing.err
	case <-ctx.Done():
		return fmt.Errorf("waiting for a checkpoint to be written to %s: %w", s.location, context.Cause(ctx))
	}
}

// Close waits for the last save, and gives up the folder. It involves no other rank, unless all are
// writing that save in the background.
func (s *Store) Close() error {
	if s.closed {
		return nil
	}
	s.closed = true
	err := s.finish(context.Background()) // bounded by the save's own deadline
	if s.background != nil {
		err = errors.Join(err, s.background.Close())
	}
	if s.lock != nil {
		s.lock.Release()
	}
	if s.folder != nil {
		err = errors.Join(err, s.folder.Close())
	}
	return err
}
