package remote

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/gallop-ml/gallop/internal/storage"
)

// partSize, with S3's limit of 10,000 parts, allows files of 156 GiB.
const partSize = 16 << 20

const s3Validation = "response_checksum_validation"

func init() { storage.Register(storage.AnyScheme, open) }

// bucket is a storage.Folder under a URL.
type bucket struct {
	blobs    *blob.Bucket
	location string
	prefix   string
	isS3     bool
	timeout  time.Duration
}

// opening is held while a driver opens a URL: S3's writes the URL's settings to a shared variable.
var opening sync.Mutex

func open(ctx context.Context, location string) (storage.Folder, error) {
	shown := storage.Redact(location)
	u, err := url.Parse(location)
	switch {
	case err != nil: // its text would show a password
		return nil, fmt.Errorf("%s is not a valid URL: write %%25 for a percent sign", shown)
	case !blob.DefaultURLMux().ValidBucketScheme(u.Scheme):
		return nil, storage.ErrUnknownScheme
	case u.Host == "":
		return nil, fmt.Errorf("%s names no bucket: use %s://bucket/path", shown, u.Scheme)
	case u.User != nil:
		return nil, fmt.Errorf("%s: credentials cannot go in a URL: set the store's environment variables", shown)
	case strings.Contains(location, "#"):
		return nil, fmt.Errorf("%s: a URL ends at its #: write %%23 for one in a name", shown)
	}
	b := &bucket{location: location, prefix: strings.Trim(u.Path, "/"), isS3: u.Scheme == "s3"}
	if err := storage.CheckName(b.prefix); err != nil {
		return nil, fmt.Errorf("%s: its path has a part that is empty or only dots", shown)
	}
	if b.timeout, err = timeoutFromEnv(); err != nil {
		return nil, err
	}
	u.Path, u.RawPath = "", ""
	// A range has no checksum, and the SDK would log that for each one.
	if b.isS3 && !u.Query().Has(s3Validation) {
		u.RawQuery = strings.TrimPrefix(u.RawQuery+"&"+s3Validation+"=when_required", "&")
	}
	opening.Lock()
	defer opening.Unlock()
	if b.blobs, err = blob.OpenBucket(ctx, u.String()); err != nil {
		return nil, storage.PathError("open", shown, err)
	}
	return b, nil
}

func (b *bucket) Location(name string) string { return storage.Join(b.location, name) }

func (b *bucket) Close() error { return b.blobs.Close() }

// do runs f on a name's key under a watchdog, and names the file in any error.
func (b *bucket) do(ctx context.Context, op, name string, f func(w *watchdog, key string) error) error {
	err := storage.CheckName(name)
	if err == nil {
		w := watch(ctx, b.timeout)
		defer w.close()
		err = f(w, path.Join(b.prefix, name))
	}
	return storage.PathError(op, b.Location(name), err)
}

// each visits the objects under a key. With a delimiter it visits one level.
func (b *bucket) each(w *watchdog, key, delimiter string, visit func(name string, object *blob.ListObject) error) error {
	prefix := strings.TrimPrefix(key+"/", "/")
	objects := b.blobs.List(&blob.ListOptions{Prefix: prefix, Delimiter: delimiter})
	for {
		var object *blob.ListObject
		err := w.wait(func() (err error) { object, err = objects.Next(w.ctx); return err })
		if err == io.EOF { //nolint:errorlint // a wrapped EOF is a broken connection
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(strings.TrimPrefix(object.Key, prefix), object); err != nil {
			return err
		}
	}
}

func (b *bucket) List(ctx context.Context, dir string) (entries []storage.Entry, err error) {
	err = b.do(ctx, "list", dir, func(w *watchdog, key string) error {
		return b.each(w, key, "/", func(name string, object *blob.ListObject) error {
			if name = strings.TrimSuffix(name, "/"); name != "" { // consoles mark a folder with an object
				entries = append(entries, storage.Entry{Name: name, IsDir: object.IsDir, Size: object.Size, ModTime: object.ModTime})
			}
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(entries, func(a, b storage.Entry) int { return cmp.Compare(a.Name, b.Name) })
	return entries, nil
}

func (b *bucket) Open(ctx context.Context, name string) (storage.File, error) {
	f := &file{bucket: b, ctx: ctx, name: name}
	err := b.do(ctx, "open", name, func(w *watchdog, key string) error {
		f.key = key
		err := w.wait(func() (err error) { f.attributes, err = b.blobs.Attributes(w.ctx, key); return err })
		if gcerrors.Code(err) == gcerrors.NotFound {
			return fs.ErrNotExist
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return f, nil
}

func (b *bucket) Write(ctx context.Context, name string, body func(io.Writer) error) error {
	return b.do(ctx, "write", name, func(w *watchdog, key string) error {
		return b.upload(w, name, key, blob.WriterOptions{BufferSize: partSize}, body)
	})
}

func (b *bucket) WriteNew(ctx context.Context, name string, data []byte) error {
	return b.do(ctx, "write", name, func(w *watchdog, key string) error {
		err := b.upload(w, name, key, blob.WriterOptions{IfNotExist: true}, func(to io.Writer) error {
			_, err := to.Write(data)
			return err
		})
		// S3 gives the second code to the loser of a close race.
		if gcerrors.Code(err) == gcerrors.FailedPrecondition || err != nil && strings.Contains(err.Error(), "ConditionalRequestConflict") {
			return fs.ErrExist
		}
		return err
	})
}

var errAbandoned = errors.New("the upload was abandoned")

func (b *bucket) upload(w *watchdog, name, key string, options blob.WriterOptions, body func(io.Writer) error) error {
	if name == "" {
		return storage.ErrNoName
	}
	options.ContentType = "application/octet-stream"
	from, to := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := b.blobs.Upload(w.ctx, key, from, &options)
		from.CloseWithError(cmp.Or(err, errAbandoned))
		done <- err
	}()
	finish := sync.OnceValue(func() error { return w.wait(func() error { return <-done }) })
	defer func() { // also if body panics
		// Other drivers commit what they have so far, unless they are cancelled. S3's gives up on the
		// stream's error, and needs its context to delete the parts that it has sent.
		if !b.isS3 {
			w.cancel(errAbandoned)
		}
		to.CloseWithError(errAbandoned)
		_ = finish()
	}()
	buffered := bufio.NewWriterSize(watchedWriter{w, to}, 64<<10)
	if err := body(buffered); err != nil {
		return err
	}
	if err := buffered.Flush(); err != nil {
		return err
	}
	to.Close()
	return finish()
}

func (b *bucket) Remove(ctx context.Context, name string) error {
	return b.do(ctx, "remove", name, func(w *watchdog, key string) error {
		if name == "" {
			return storage.ErrNoName
		}
		// Some stores keep a folder after its last file, as an object whose key ends in a slash.
		keys := []string{key}
		err := b.each(w, key, "", func(_ string, object *blob.ListObject) error {
			keys = append(keys, object.Key)
			for dir := path.Dir(object.Key); len(dir) >= len(key) && dir != "."; dir = path.Dir(dir) {
				keys = append(keys, dir+"/")
			}
			return nil
		})
		if err != nil {
			return err
		}
		slices.Sort(keys)
		for _, key := range slices.Backward(slices.Compact(keys)) {
			err := w.wait(func() error { return b.blobs.Delete(w.ctx, key) })
			if err != nil && gcerrors.Code(err) != gcerrors.NotFound {
				return err
			}
		}
		return nil
	})
}
