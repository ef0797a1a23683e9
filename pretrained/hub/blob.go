package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

// leastProgress is how many bytes must come within the timeout, and in an attempt for it not to
// count as a failure. So a server that trickles cannot keep a call for ever.
const leastProgress = 64 << 10

var errWrongHash = errors.New("the download's hash is wrong")

// A transfer writes one blob's partial file, which outlives a process that dies.
//
// Some network file systems grant every node its own lock, so there may be other writers. Hence each
// byte is written at its own offset, and the file is never truncated: all write the same file.
type transfer struct {
	client *client
	file   fileInfo
	out    *os.File
	done   int64 // how much of the file's start is there
	report func(done, total int64)
}

// fetchBlob makes the file appear at path, whole and with the right hash.
func fetchBlob(ctx context.Context, client *client, file fileInfo, path string, report func(done, total int64)) error {
	err := fetchBlobOnce(ctx, client, file, path, report)
	if errors.Is(err, errWrongHash) { // perhaps only what an earlier process left was damaged
		slog.Warn("hub: downloading again from the start", "file", client.repo+"/"+file.name, "error", err)
		err = fetchBlobOnce(ctx, client, file, path, report)
	}
	return err
}

func fetchBlobOnce(ctx context.Context, client *client, file fileInfo, path string, report func(done, total int64)) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	out, err := os.OpenFile(path+".incomplete", os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	defer out.Close()
	info, err := out.Stat()
	if err != nil {
		return err
	}
	t := &transfer{client, file, out, info.Size(), report}
	if err := t.receive(ctx); err != nil {
		return err
	}
	if err := out.Sync(); err != nil {
		return err
	}
	err = verify(ctx, out, file.hash)
	named, _ := os.Stat(out.Name())
	switch {
	case !os.SameFile(info, named): // another writer has moved or removed it
		if !isFile(path) {
			return fmt.Errorf("%w, or another process removed %s: try again", errWrongHash, out.Name())
		}
	case errors.Is(err, errWrongHash):
		return errors.Join(err, os.Remove(out.Name()))
	case err != nil:
		return err
	default:
		if err := os.Rename(out.Name(), path); err != nil && !isFile(path) {
			return err
		}
	}
	report(t.done, t.done)
	return nil
}

// receive gets the rest of the file, in as many attempts as make progress.
func (t *transfer) receive(ctx context.Context) error {
	retries := retrier{what: t.client.repo + "/" + t.file.name}
	furthest := t.done
	for t.file.size < 0 || t.done < t.file.size {
		err := t.attempt(ctx)
		if err == nil {
			break
		}
		if t.done >= furthest+leastProgress {
			furthest = t.done
			retries.failures = 0
		}
		if err := retries.pause(ctx, err); err != nil {
			return err
		}
	}
	return nil
}

func (t *transfer) attempt(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(t.client.timeout, func() { cancel(silence(t.client.timeout)) })
	defer watchdog.Stop()

	// Each attempt starts at the hub, since the URL that it redirects to expires.
	response, err := t.client.send(ctx, http.MethodGet, t.file.commit, t.file.name, t.done)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK: // also from a server that ignores Range
		t.done = 0
		if t.file.size < 0 {
			t.file.size = response.ContentLength
		}
	case http.StatusPartialContent:
		if err := t.acceptRange(response.Header.Get("Content-Range")); err != nil {
			return err
		}
	case http.StatusRequestedRangeNotSatisfiable: // there is no more, and the hash will tell if that is right
		return nil
	default:
		return t.client.refusal(response, t.file.commit)
	}

	buffer := make([]byte, 256<<10)
	for watched := t.done; ; {
		if t.done != t.file.size { // the last report follows the check of the hash
			t.report(t.done, t.file.size)
		}
		n, readErr := response.Body.Read(buffer)
		if t.file.size >= 0 && t.done+int64(n) > t.file.size {
			return fmt.Errorf("%s sends more than the file's %d bytes: check HF_ENDPOINT and any proxy", response.Request.URL.Host, t.file.size)
		}
		if _, err := t.out.WriteAt(buffer[:n], t.done); err != nil {
			return err
		}
		t.done += int64(n)
		switch {
		case readErr == io.EOF && t.done >= t.file.size:
			return nil
		case readErr != nil:
			return &outage{cause: fmt.Errorf("the download stopped after %d bytes: %w", t.done, cmp.Or(context.Cause(ctx), readErr))}
		case t.done >= watched+leastProgress:
			watched = t.done
			watchdog.Reset(t.client.timeout)
		}
	}
}

func (t *transfer) acceptRange(contentRange string) error {
	var first, last, size int64
	fields, _ := fmt.Sscanf(contentRange, "bytes %d-%d/%d", &first, &last, &size) // the size may be "*"
	if fields < 2 || first < 0 || first > t.done {
		return fmt.Errorf("the server sent the range %.80q when asked for the bytes from %d on: remove %s, or check HF_ENDPOINT and any proxy",
			contentRange, t.done, t.out.Name())
	}
	t.done = first
	if t.file.size < 0 && fields == 3 {
		t.file.size = size
	}
	return nil
}

// verify checks what is on the disk: a large file against its SHA-256, and any other against its
// name in Git.
func verify(ctx context.Context, file *os.File, want string) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	hash := sha256.New()
	if len(want) == 2*sha1.Size {
		hash = sha1.New()
		fmt.Fprintf(hash, "blob %d\x00", info.Size())
	}
	const step = 64 << 20 // between looks at the context
	buffer := make([]byte, 256<<10)
	for offset := int64(0); offset < info.Size(); offset += step {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(hash, io.NewSectionReader(file, offset, step), buffer); err != nil {
			return err
		}
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != want {
		return fmt.Errorf("%w: it is %s and should be %s: try again, or check HF_ENDPOINT and any proxy", errWrongHash, got, want)
	}
	return nil
}
