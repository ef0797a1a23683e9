package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"

	"gocloud.dev/blob"

	"github.com/gallop-ml/gallop/internal/storage"
)

const (
	// Reading and dropping this many bytes is quicker than a new request.
	maxGap = 256 << 10
	// How often in a row a stream may break before it has given anything.
	maxBreaks = 3
)

var errReplaced = errors.New("it was replaced while it was being read")

// file reads an object through one stream, which it opens again when a read goes elsewhere.
type file struct {
	bucket     *bucket
	ctx        context.Context
	name, key  string
	attributes *blob.Attributes

	mu       sync.Mutex
	closed   bool
	stream   *blob.Reader
	watchdog *watchdog
	at, end  int64 // where the stream is, and where it stops
}

func (f *file) Size() int64 { return f.attributes.Size }

func (f *file) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.closeStream()
	return nil
}

func (f *file) closeStream() {
	if f.stream != nil {
		f.stream.Close()
	}
	if f.watchdog != nil {
		f.watchdog.close()
	}
	f.stream, f.watchdog = nil, nil
}

func (f *file) ReadAt(p []byte, offset int64) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n, err := f.read(p[:max(0, min(int64(len(p)), f.Size()-max(offset, 0)))], offset)
	switch {
	case err != nil:
		f.closeStream()
		return n, storage.PathError("read", f.bucket.Location(f.name), err)
	case n < len(p):
		return n, io.EOF
	}
	return n, nil
}

func (f *file) read(p []byte, offset int64) (n int, err error) {
	switch {
	case f.closed:
		return 0, fs.ErrClosed
	case offset < 0:
		return 0, fs.ErrInvalid
	case f.ctx.Err() != nil:
		return 0, context.Cause(f.ctx)
	}
	for breaks := 0; n < len(p); {
		at := offset + int64(n)
		if f.stream == nil || at < f.at || at > f.at+maxGap || at >= f.end {
			if err := f.openStream(at, int64(len(p)-n)); err != nil {
				return n, err
			}
		}
		var got int
		err := f.watchdog.wait(func() (err error) {
			if _, err := io.CopyN(io.Discard, f.stream, at-f.at); err != nil {
				return err
			}
			got, err = io.ReadFull(f.stream, p[n:n+int(min(int64(len(p)-n), chunk, f.end-at))])
			return err
		})
		n += got
		f.at = at + int64(got)
		if got > 0 {
			breaks = 0
		}
		if err != nil {
			if f.watchdog.ctx.Err() != nil {
				return n, err
			}
			if breaks++; breaks > maxBreaks {
				// Not %w: an EOF would make the caller take a whole file for a truncated one.
				return n, fmt.Errorf("the connection keeps breaking: %v", err) //nolint:errorlint // see above
			}
			f.closeStream()
		}
	}
	return n, nil
}

// openStream asks for just the bytes wanted, or for the rest of the file once reads go forward.
func (f *file) openStream(at, length int64) error {
	if f.at > 0 && at >= f.at && at <= f.at+maxGap {
		length = f.Size() - at
	}
	f.closeStream()
	watchdog := watch(f.ctx, f.bucket.timeout)
	err := watchdog.wait(func() (err error) {
		if f.stream, err = f.bucket.blobs.NewRangeReader(watchdog.ctx, f.key, at, length, nil); err != nil {
			return err
		}
		// A stream keeps the version that it began with, but has no portable way to say which.
		now, err := f.bucket.blobs.Attributes(watchdog.ctx, f.key)
		if err == nil && (now.ETag != f.attributes.ETag || now.Size != f.Size()) {
			return errReplaced
		}
		return err
	})
	f.watchdog = watchdog
	f.at, f.end = at, at+length
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New(err.Error()) // the connection ended, not the file
	}
	return err
}
