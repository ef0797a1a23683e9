package lock

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
)

func takeLease(ctx context.Context, folder storage.Folder, term time.Duration) (*lease, error) {
	return leaseTerms{folder: folder, dir: ".lease", term: term}.take(ctx)
}

func TestLease(t *testing.T) {
	folder, err := storage.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	first, err := takeLease(t.Context(), folder, 100*time.Millisecond)
	require.NoError(t, err)
	_, err = takeLease(t.Context(), folder, time.Minute)
	require.ErrorIs(t, err, ErrInUse)
	require.NoError(t, first.Check(t.Context()))

	first.stop() // as a job that is dead or frozen
	<-first.done
	second, err := takeLease(t.Context(), folder, 100*time.Millisecond)
	require.NoError(t, err)
	require.ErrorIs(t, first.Check(t.Context()), ErrInUse, "if it wakes, it must not commit")
	first.Release()
	require.NoError(t, second.Check(t.Context()))

	second.Release()
	third, err := takeLease(t.Context(), folder, time.Hour)
	require.NoError(t, err)
	require.ErrorIs(t, first.Check(t.Context()), ErrInUse, "although its number is in use again")
	third.Release()
}

// distant is a folder that, like a bucket, is slow to read and fails the read of a file that has
// been replaced since it was opened.
type distant struct {
	storage.Folder
	writes atomic.Int64
	delay  func()
}

func (d *distant) Write(ctx context.Context, name string, body func(io.Writer) error) error {
	defer d.writes.Add(1)
	return d.Folder.Write(ctx, name, body)
}

func (d *distant) Open(ctx context.Context, name string) (storage.File, error) {
	before := d.writes.Load()
	d.delay()
	if d.writes.Load() != before {
		return nil, errors.New("it was replaced while it was being read")
	}
	return d.Folder.Open(ctx, name)
}

func TestARenewalDoesNotSpoilAReadOfTheLease(t *testing.T) {
	local, err := storage.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	folder := &distant{Folder: local, delay: func() { time.Sleep(10 * time.Millisecond) }}
	held, err := takeLease(t.Context(), folder, 100*time.Millisecond)
	require.NoError(t, err)
	defer held.Release()
	for range 30 {
		require.NoError(t, held.Check(t.Context()), "the holder's save would fail")
	}

	rival := &distant{Folder: local}
	rival.delay = sync.OnceFunc(func() { rival.writes.Add(1) })
	_, err = takeLease(t.Context(), rival, time.Minute)
	require.ErrorIs(t, err, ErrInUse)
}
