package storage

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"
)

// local is a directory of this machine.
type local string

// A file is written under a name of this form, which List hides.
var partialPattern = regexp.MustCompile(`^\.gallop-[A-Z2-7]{26}\.partial$`)

// abandonedAfter is how long a partial file must lie untouched before it counts as a dead writer's.
const abandonedAfter = 15 * time.Minute

// Location does not clean the path: "link/.." is not "." if link is a symbolic one.
func (l local) Location(name string) string {
	switch {
	case name == "":
		return string(l)
	case l == ".":
		return name
	}
	return strings.TrimRight(string(l), "/") + "/" + name
}

func (local) Close() error { return nil }

func (l local) path(ctx context.Context, op, name string) (string, error) {
	path := l.Location(name)
	return path, PathError(op, path, errors.Join(CheckName(name), context.Cause(ctx)))
}

func (l local) List(ctx context.Context, dir string) ([]Entry, error) {
	path, err := l.path(ctx, "list", dir)
	if err != nil {
		return nil, err
	}
	found, err := os.ReadDir(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var entries []Entry
	for _, entry := range found {
		if partialPattern.MatchString(entry.Name()) {
			continue
		}
		info, err := os.Stat(path + "/" + entry.Name())
		switch {
		case errors.Is(err, fs.ErrNotExist): // removed meanwhile, or a dangling link
		case err != nil:
			return nil, err
		case info.IsDir():
			entries = append(entries, Entry{Name: entry.Name(), IsDir: true})
		default:
			entries = append(entries, Entry{Name: entry.Name(), Size: info.Size(), ModTime: info.ModTime()})
		}
	}
	return entries, nil
}

type localFile struct {
	*os.File
	ctx  context.Context
	size int64
}

func (f *localFile) Size() int64 { return f.size }

func (f *localFile) ReadAt(p []byte, offset int64) (int, error) {
	if err := context.Cause(f.ctx); err != nil {
		return 0, PathError("read", f.Name(), err)
	}
	return f.File.ReadAt(p, offset)
}

func (l local) Open(ctx context.Context, name string) (File, error) {
	path, err := l.path(ctx, "open", name)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a named pipe would block
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil {
		err = regular(info)
	}
	if err != nil {
		file.Close()
		return nil, PathError("open", path, err)
	}
	return &localFile{file, ctx, info.Size()}, nil
}

func regular(info fs.FileInfo) error {
	switch {
	case info.IsDir():
		return syscall.EISDIR
	case !info.Mode().IsRegular():
		return errors.New("not a regular file")
	}
	return nil
}

func (l local) Write(ctx context.Context, name string, body func(io.Writer) error) error {
	return l.write(ctx, name, body, os.Rename)
}

func (l local) WriteNew(ctx context.Context, name string, data []byte) error {
	return l.write(ctx, name, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}, func(partial, path string) error {
		err := os.Link(partial, path)
		if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.EPERM) {
			return claimAndRename(partial, path)
		}
		return err
	})
}

// claimAndRename serves file systems without hard links, where the file is empty for a moment.
func claimAndRename(partial, path string) error {
	claim, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	if err := errors.Join(claim.Close(), os.Rename(partial, path)); err != nil {
		os.Remove(path)
		return err
	}
	return nil
}

func (l local) write(ctx context.Context, name string, body func(io.Writer) error, commit func(partial, path string) error) error {
	path, err := l.path(ctx, "write", name)
	if err != nil {
		return err
	}
	fail := func(err error) error { return PathError("write", path, withoutPath(err)) }
	old, err := os.Stat(path)
	if err == nil && regular(old) != nil { // a rename would replace even a device
		return fail(regular(old))
	}
	dir := parent(path)
	if err := makeDir(dir); err != nil {
		return PathError("write", path, err)
	}
	removeAbandoned(dir)
	partial := dir + "/.gallop-" + rand.Text() + ".partial"
	file, err := os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return fail(err)
	}
	defer os.Remove(partial)
	defer file.Close()
	if old != nil {
		_ = file.Chmod(old.Mode().Perm()) // some file systems have no modes
	}
	buffered := bufio.NewWriterSize(localWriter{ctx, file, path}, 256<<10)
	if err := body(buffered); err != nil {
		return PathError("write", path, err)
	}
	for _, step := range []func() error{
		buffered.Flush, file.Sync, file.Close,
		func() error { return context.Cause(ctx) },
		func() error { return commit(partial, path) },
		func() error { return syncDir(dir) },
	} {
		if err := step(); err != nil {
			return fail(err)
		}
	}
	return nil
}

// localWriter obeys a context, and blames the file's final name.
type localWriter struct {
	ctx  context.Context
	file *os.File
	path string
}

func (w localWriter) Write(p []byte) (n int, err error) {
	if err = context.Cause(w.ctx); err == nil {
		n, err = w.file.Write(p)
	}
	return n, PathError("write", w.path, withoutPath(err))
}

func withoutPath(err error) error {
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		return named.Err
	}
	if named, ok := errors.AsType[*os.LinkError](err); ok {
		return named.Err
	}
	return err
}

func parent(path string) string {
	dir, _ := filepath.Split(strings.TrimRight(path, "/"))
	if dir == "" {
		return "."
	}
	return dir
}

// makeDir is os.MkdirAll, but what it makes outlasts a power cut.
func makeDir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == "." {
		return err
	}
	if err := makeDir(parent(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(parent(dir))
}

func syncDir(dir string) error {
	file, err := os.Open(dir)
	if errors.Is(err, fs.ErrPermission) { // a folder may be writable and not readable
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	// Some network and FUSE file systems cannot sync a directory.
	if err := file.Sync(); err != nil && !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// removeAbandoned frees the space that killed writers left. It is only housekeeping, so it ignores
// failures.
func removeAbandoned(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if partialPattern.MatchString(entry.Name()) {
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
				os.Remove(dir + "/" + entry.Name())
			}
		}
	}
}

func (l local) Remove(ctx context.Context, name string) error {
	path, err := l.path(ctx, "remove", name)
	if err != nil {
		return err
	}
	if name == "" {
		return PathError("remove", path, ErrNoName)
	}
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	if err := syncDir(parent(path)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
