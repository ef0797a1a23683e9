package weights

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/gallop-ml/gallop/internal/storage"
)

// usualNames are what a folder's weights are called, the preferred format first.
var usualNames = []string{"model.safetensors", "pytorch_model.bin"}

// fileSet is a file, or all the shards of an index, parsed and still open.
type fileSet struct {
	location string
	root     any
	metadata map[string]string
	parts    []part
	closers  []io.Closer
}

type part struct {
	*contents
	location string
	r        io.ReaderAt
	size     int64
}

func (s *fileSet) close() (err error) {
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

// withLocation names the file in an error, if it has a name.
func withLocation(location string, err error) error {
	if location == "" {
		return err
	}
	return storage.PathError("load", location, err)
}

func open(ctx context.Context, location string) (*fileSet, error) {
	s := &fileSet{}
	if err := s.open(ctx, location); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *fileSet) open(ctx context.Context, location string) error {
	dir, name := storage.Split(location)
	folder, err := storage.Open(ctx, dir)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, folder)
	var file storage.File
	if name != "" {
		file, err = folder.Open(ctx, name)
	}
	if name == "" || errors.Is(err, syscall.EISDIR) || errors.Is(err, fs.ErrNotExist) {
		if name, err = findIn(ctx, folder, name, err); err == nil {
			file, err = folder.Open(ctx, name)
		}
	}
	if err != nil {
		return err
	}
	s.location = folder.Location(name)
	p, err := s.add(file, s.location)
	switch {
	case errors.Is(err, errIndex):
		return withLocation(s.location, s.openShards(ctx, folder, name))
	case err != nil:
		return err
	}
	s.root, s.metadata = p.root, p.metadata
	return nil
}

func (s *fileSet) add(file storage.File, location string) (part, error) {
	s.closers = append(s.closers, file)
	c, err := parse(file, file.Size())
	if err != nil {
		return part{}, withLocation(location, err)
	}
	p := part{c, location, file, file.Size()}
	s.parts = append(s.parts, p)
	return p, nil
}

// findIn returns the name of the weights in dir. openErr is why dir did not open as a file.
func findIn(ctx context.Context, folder storage.Folder, dir string, openErr error) (string, error) {
	entries, err := folder.List(ctx, dir)
	if len(entries) == 0 && errors.Is(openErr, fs.ErrNotExist) {
		return "", openErr
	} else if err != nil {
		return "", err
	}
	var found []string
	for _, usual := range usualNames {
		for _, entry := range entries {
			if !entry.IsDir && (entry.Name == usual || entry.Name == usual+".index.json") {
				found = append(found, entry.Name)
			}
		}
		switch len(found) {
		case 1:
			return strings.TrimPrefix(dir+"/"+found[0], "/"), nil
		case 2:
			return "", withLocation(folder.Location(dir), fmt.Errorf("the folder has both %s and %s: name the one that you mean", found[0], found[1]))
		}
	}
	return "", withLocation(folder.Location(dir), fmt.Errorf("%w: the folder has no %s, nor an index of either: name the file",
		fs.ErrNotExist, strings.Join(usualNames, " or ")))
}
