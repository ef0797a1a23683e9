package table

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/gallop-ml/gallop/internal/storage"
)

// web is one file on an HTTP server, as a folder.
type web struct {
	url, shown string
	timeout    time.Duration // for which the server may be silent
	size       int64
	version    string
	copy       *os.File // of the whole file, if the server gives no ranges; it has no name, and the collector closes it
}

const defaultTimeout = 5 * time.Minute

// A request that fails in a way that may pass is made again after each of these pauses.
var pauses = []time.Duration{100 * time.Millisecond, time.Second, 4 * time.Second, 15 * time.Second}

func openWeb(ctx context.Context, location string) (*web, error) {
	u, err := url.Parse(location)
	if err != nil || u.Host == "" {
		return nil, errors.New("the table's URL is not valid: use https://host/path, and write %25 for a percent sign")
	}
	u.User, u.RawQuery, u.Fragment = nil, "", "" // a query may be a signature
	w := &web{url: location, shown: u.String()}
	w.timeout, err = time.ParseDuration(cmp.Or(os.Getenv("GALLOP_TIMEOUT"), defaultTimeout.String()))
	if err != nil || w.timeout <= 0 {
		return nil, fmt.Errorf("GALLOP_TIMEOUT is %q: give a duration such as 90s or 10m", os.Getenv("GALLOP_TIMEOUT"))
	}
	// A wrong address should not take as long to report as a server in use may take to come back.
	err = w.get(ctx, 0, 1, pauses[:2], func(response *http.Response, body io.Reader) error {
		w.version = versionOf(response)
		if response.StatusCode == http.StatusOK {
			return w.download(body)
		}
		var err error
		_, w.size, err = rangeOf(response)
		return err
	})
	return w, storage.PathError("open", w.shown, err)
}

func (w *web) download(body io.Reader) error {
	file, err := os.CreateTemp("", "gallop-table-")
	if err != nil {
		return lasting{err}
	}
	if err = os.Remove(file.Name()); err == nil {
		w.size, err = io.Copy(file, body)
	}
	if err != nil {
		file.Close()
		return err
	}
	w.copy = file
	return nil
}

func versionOf(response *http.Response) string {
	return cmp.Or(response.Header.Get("ETag"), response.Header.Get("Last-Modified"))
}

// rangeOf returns where a response's part begins, and the size of the whole file.
func rangeOf(response *http.Response) (first, size int64, err error) {
	header := response.Header.Get("Content-Range")
	if response.StatusCode == http.StatusRequestedRangeNotSatisfiable {
		return 0, 0, nil // the file is empty, or shorter than it was
	}
	var last int64
	if _, err := fmt.Sscanf(header, "bytes %d-%d/%d", &first, &last, &size); err != nil || size < 0 {
		return 0, 0, lasting{fmt.Errorf("the server answered a request for a part with %s and the range %q: download the file first", response.Status, header)}
	}
	return first, size, nil
}

// lasting is a failure that another try would not mend.
type lasting struct{ error }

func (w *web) get(ctx context.Context, offset, length int64, pauses []time.Duration, use func(*http.Response, io.Reader) error) error {
	for try := 0; ; try++ {
		err := w.getOnce(ctx, offset, length, use)
		if final, ok := errors.AsType[lasting](err); ok || err == nil {
			return final.error
		}
		if try == len(pauses) {
			// Not %w: an EOF would make the caller take a whole file for a truncated one.
			return fmt.Errorf("the request failed %d times: %v", try+1, err) //nolint:errorlint // see above
		}
		select {
		case <-time.After(pauses[try]):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (w *web) getOnce(ctx context.Context, offset, length int64, use func(*http.Response, io.Reader) error) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(w.timeout, func() {
		cancel(fmt.Errorf("the server was silent for %v (GALLOP_TIMEOUT): %w", w.timeout, os.ErrDeadlineExceeded))
	})
	defer watchdog.Stop()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = lasting{context.Cause(ctx)}
		}
	}()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, w.url, nil)
	if err != nil {
		return lasting{err}
	}
	request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return errors.Unwrap(err) // without the URL
	}
	defer response.Body.Close()
	refusal := fmt.Errorf("the server answered %s", response.Status)
	switch code := response.StatusCode; {
	case code == http.StatusOK || code == http.StatusPartialContent || code == http.StatusRequestedRangeNotSatisfiable:
		return use(response, watched{response.Body, watchdog, w.timeout})
	case code == http.StatusNotFound:
		return lasting{fmt.Errorf("%w: %w", refusal, fs.ErrNotExist)}
	case code == http.StatusRequestTimeout || code == http.StatusTooManyRequests || code >= http.StatusInternalServerError:
		return refusal
	}
	return lasting{refusal}
}

// watched puts off a watchdog for as long as bytes arrive.
type watched struct {
	body     io.Reader
	watchdog *time.Timer
	timeout  time.Duration
}

func (w watched) Read(p []byte) (int, error) {
	w.watchdog.Reset(w.timeout)
	return w.body.Read(p)
}

func (w *web) Open(ctx context.Context, _ string) (storage.File, error) { return webFile{w, ctx}, nil }
func (w *web) Location(string) string                                   { return w.shown }
func (w *web) Size() int64                                              { return w.size }
func (w *web) Close() error                                             { return nil }

type webFile struct {
	*web
	ctx context.Context
}

func (f webFile) ReadAt(p []byte, offset int64) (int, error) {
	if f.copy != nil {
		return f.copy.ReadAt(p, offset)
	}
	n := int(max(0, min(int64(len(p)), f.size-offset)))
	if n > 0 {
		if err := f.fill(p[:n], offset); err != nil {
			return 0, storage.PathError("read", f.shown, err)
		}
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

func (f webFile) fill(p []byte, offset int64) error {
	return f.get(f.ctx, offset, int64(len(p)), pauses, func(response *http.Response, body io.Reader) error {
		first, size := int64(0), response.ContentLength
		if response.StatusCode != http.StatusOK || int64(len(p)) < f.size { // else the whole file is what was asked for
			var err error
			if first, size, err = rangeOf(response); err != nil {
				return err
			}
		}
		if size != f.size || versionOf(response) != f.version {
			return lasting{errChanged}
		}
		if first != offset {
			return lasting{fmt.Errorf("the server sent the bytes from %d, not those from %d: download the file first", first, offset)}
		}
		_, err := io.ReadFull(body, p)
		return err
	})
}
