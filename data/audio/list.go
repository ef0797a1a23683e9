package audio

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/data/internal/stray"
)

// listing is the sound files under a folder.
type listing struct {
	paths  []string
	others []string // in formats that cannot be read, which a user would miss if they went in silence
}

func listSounds(ctx context.Context, dir string) ([]string, error) {
	var l listing
	if err := l.add(ctx, dir, nil); err != nil {
		return nil, err
	}
	switch {
	case len(l.paths) == 0 && len(l.others) > 0:
		return nil, fmt.Errorf("it has no .wav or .flac file: convert those such as %s", l.others[0])
	case len(l.paths) == 0:
		return nil, errors.New("it has no .wav or .flac file")
	case len(l.others) > 0:
		slog.Warn("leaving out sounds that are neither WAV nor FLAC", "count", len(l.others), "first", l.others[0])
	}
	slices.Sort(l.paths)
	return l.paths, nil
}

func (l *listing) add(ctx context.Context, dir string, above []fs.FileInfo) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	self, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(above, func(parent fs.FileInfo) bool { return os.SameFile(parent, self) }) {
		return nil // a link back up
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if stray.Is(entry.Name()) {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if isFolder(path, entry) {
			if err := l.add(ctx, path, append(above, self)); err != nil {
				return err
			}
			continue
		}
		switch strings.ToLower(filepath.Ext(path)) {
		case ".wav", ".flac":
			l.paths = append(l.paths, path)
		case ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".sph", ".wma", ".webm":
			l.others = append(l.others, path)
		}
	}
	return nil
}

// isFolder takes a broken link for a file, so that one to a sound is reported when it is read.
func isFolder(path string, entry fs.DirEntry) bool {
	if entry.Type()&fs.ModeSymlink == 0 {
		return entry.IsDir()
	}
	target, err := os.Stat(path)
	return err == nil && target.IsDir()
}
