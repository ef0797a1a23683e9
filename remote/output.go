package remote

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/storage"
)

// KeptError says that output did not reach its location, and where it is instead. [Upload] can try
// again.
type KeptError struct {
	Dir string
	Err error
}

func (e *KeptError) Error() string { return fmt.Sprintf("%v; the files are kept in %s", e.Err, e.Dir) }

// Unwrap returns the error of the body or the upload.
func (e *KeptError) Unwrap() error { return e.Err }

// WithLocalDir calls body with a folder in which to write the output for a location. For a path,
// that is the path itself, made if need be. For a URL, it is a new temporary folder, which is
// uploaded and removed once body succeeds. A URL that cannot be listed is an error before body runs.
//
// If body or the upload fails, the files stay, and the error is a [*KeptError]. If body panics, they
// stay too, and their place is logged.
func WithLocalDir(ctx context.Context, location string, body func(dir string) error) error {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return err
	}
	defer folder.Close()
	if dir, ok := storage.LocalPath(location); ok {
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return err
		}
		if err := body(dir); err != nil {
			return &KeptError{dir, err}
		}
		return nil
	}
	if _, err := folder.List(ctx, ""); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "gallop-output-")
	if err != nil {
		return err
	}
	returned := false
	defer func() {
		if !returned {
			slog.ErrorContext(ctx, "the output was not uploaded, and its files are kept", "location", location, "dir", dir)
		}
	}()
	err = body(dir)
	returned = true
	if err == nil {
		err = upload(ctx, dir, folder)
	}
	if err != nil {
		return &KeptError{dir, err}
	}
	return os.RemoveAll(dir)
}

// Upload copies the files in and below a local folder to a location, and replaces those of the same
// names. It follows symbolic links. Each file appears whole or not at all, and JSON files go last,
// so that an index or a manifest does not appear before what it lists.
func Upload(ctx context.Context, dir, location string) error {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return err
	}
	defer folder.Close()
	return upload(ctx, dir, folder)
}

func upload(ctx context.Context, dir string, to storage.Folder) error {
	from, err := storage.Open(ctx, dir) // first, as it refuses "", which would list the root
	if err != nil {
		return err
	}
	defer from.Close()
	names, err := filesIn(dir, "", nil)
	if err != nil {
		return err
	}
	for _, last := range []bool{false, true} {
		for _, name := range names {
			if strings.HasSuffix(name, ".json") != last {
				continue
			}
			if err := copyFile(ctx, from, to, name); err != nil {
				return err
			}
		}
	}
	return nil
}

// filesIn lists the files below root/name. above holds the folders on the way, to catch a loop of links.
func filesIn(root, name string, above []fs.FileInfo) ([]string, error) {
	at := root + "/" + name
	info, err := os.Stat(at)
	switch {
	case err != nil:
		return nil, err
	case !info.IsDir():
		return []string{name}, nil
	case slices.ContainsFunc(above, func(dir fs.FileInfo) bool { return os.SameFile(dir, info) }):
		return nil, fmt.Errorf("%s is a link to a folder that holds it", at)
	}
	entries, err := os.ReadDir(at)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, entry := range entries {
		inner, err := filesIn(root, path.Join(name, entry.Name()), append(above, info))
		if err != nil {
			return nil, err
		}
		names = append(names, inner...)
	}
	return names, nil
}

func copyFile(ctx context.Context, from, to storage.Folder, name string) error {
	file, err := from.Open(ctx, name)
	if err != nil {
		return err
	}
	defer file.Close()
	return to.Write(ctx, name, func(w io.Writer) error {
		_, err := io.CopyN(w, io.NewSectionReader(file, 0, file.Size()), file.Size())
		return err
	})
}
