package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
	"time"
)

// Folder is a local directory or a prefix in a bucket. Names in it are relative and separated by
// slashes, and "" is the folder itself. Errors name the file's whole location. A Folder is safe for
// concurrent use.
type Folder interface {
	// List returns the files and folders directly in dir, sorted by name. A missing dir is empty.
	List(ctx context.Context, dir string) ([]Entry, error)
	// Open opens a file for reading, or returns [fs.ErrNotExist]. ctx also bounds the reads.
	Open(ctx context.Context, name string) (File, error)
	// Write makes or replaces a file, and any folders above it, with what body writes. If body or
	// the write fails, or the process dies, a file of that name stays as it was.
	Write(ctx context.Context, name string, body func(io.Writer) error) error
	// WriteNew is Write unless the file exists, when it returns [fs.ErrExist]. Of several callers at
	// once, in any processes, one succeeds.
	WriteNew(ctx context.Context, name string, data []byte) error
	// Remove deletes a file, or a folder with all that is in it. A missing one is not an error.
	Remove(ctx context.Context, name string) error
	// Location returns the path or URL of name, for messages and for [Open].
	Location(name string) string
	// Close releases the connection, if there is one.
	Close() error
}

// Entry is a file or folder that [Folder.List] found.
type Entry struct {
	Name    string // without the listed dir
	IsDir   bool
	Size    int64     // of a file
	ModTime time.Time // of a file, by the storage's clock
}

// File is an open file. Reads that follow on from one another cost a remote file one request.
type File interface {
	io.ReaderAt
	io.Closer
	Size() int64
}

// Opener opens the folder at a URL. It returns [ErrUnknownScheme] for one that is not its own.
type Opener func(ctx context.Context, location string) (Folder, error)

// ErrUnknownScheme means that the program did not import the package for a URL's scheme.
var ErrUnknownScheme = errors.New("no storage for this kind of URL")

var openers sync.Map // scheme to Opener

// AnyScheme registers an [Opener] for the schemes that have none of their own.
const AnyScheme = "*"

// Register makes [Open] hand URLs with this scheme to open.
func Register(scheme string, open Opener) { openers.Store(scheme, open) }

// Open returns the folder at a location. The folder need not exist, and Open does not make it.
func Open(ctx context.Context, location string) (Folder, error) {
	if location == "" {
		return nil, errors.New("the location is empty: give a path or a URL")
	}
	if path, ok := LocalPath(location); ok {
		return local(path), nil
	}
	scheme := schemeOf(location)
	if scheme == "file" {
		return nil, fmt.Errorf("%s is not a file URL of this machine: use file:///path, or a plain path", Redact(location))
	}
	for _, key := range []string{scheme, AnyScheme} {
		if open, ok := openers.Load(key); ok {
			if folder, err := open.(Opener)(ctx, location); !errors.Is(err, ErrUnknownScheme) {
				return folder, err
			}
		}
	}
	return nil, fmt.Errorf("%s: %w: %s", Redact(location), ErrUnknownScheme, remedy(scheme))
}

func remedy(scheme string) string {
	const remote = `_ "github.com/gallop-ml/gallop/remote`
	switch scheme {
	case "s3":
		return `add import ` + remote + `/s3" to the program`
	case "gs":
		return `add imports ` + remote + `" and _ "gocloud.dev/blob/gcsblob" to the program`
	case "azblob":
		return `add imports ` + remote + `" and _ "gocloud.dev/blob/azureblob" to the program`
	case "http", "https":
		return "download the file first"
	}
	return `add imports ` + remote + `" and a gocloud.dev/blob driver for ` + scheme + `:// to the program`
}

// ReadFile returns the whole of a small file. One of more than limit bytes is an error.
func ReadFile(ctx context.Context, folder Folder, name string, limit int64) ([]byte, error) {
	file, err := folder.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if file.Size() > limit {
		return nil, &fs.PathError{Op: "read", Path: folder.Location(name), Err: fmt.Errorf("its %d bytes are over the limit of %d", file.Size(), limit)}
	}
	data := make([]byte, file.Size())
	if _, err := io.ReadFull(io.NewSectionReader(file, 0, file.Size()), data); err != nil {
		return nil, PathError("read", folder.Location(name), err)
	}
	return data, nil
}

// WriteFile is [Folder.Write] for data that is already in memory.
func WriteFile(ctx context.Context, folder Folder, name string, data []byte) error {
	return folder.Write(ctx, name, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// PathError says that op failed at a location, unless err is nil or already says so.
func PathError(op, location string, err error) error {
	if named, ok := errors.AsType[*fs.PathError](err); err == nil || ok && named.Path == location {
		return err
	}
	return &fs.PathError{Op: op, Path: location, Err: err}
}

// CheckName refuses a name that could reach outside its folder.
func CheckName(name string) error {
	if name != "" && (name == "." || !fs.ValidPath(name)) {
		return fmt.Errorf("%q is not a name inside the folder", name)
	}
	return nil
}

// ErrNoName is what [Folder.Remove] gives for "", so that a slip cannot delete everything.
var ErrNoName = errors.New("no name was given")
