package vision

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/data/internal/stray"
)

var (
	imageExtensions  = []string{".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"}
	unreadExtensions = []string{".avif", ".bmp", ".gif", ".heic", ".heif", ".jxl", ".pgm", ".ppm", ".tif", ".tiff"}
)

// lister finds image files.
type lister struct {
	unread []string // the pictures in other formats that it has passed
}

// imagesUnder returns paths sorted by folder, and then by name.
func (l *lister) imagesUnder(ctx context.Context, top string) (paths []string, err error) {
	byFolder := map[string][]string{}
	var walk func(dir string, parents []fs.FileInfo) error
	walk = func(dir string, parents []fs.FileInfo) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		info, err := os.Stat(dir)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(parents, func(parent fs.FileInfo) bool { return os.SameFile(parent, info) }) {
			return fmt.Errorf("%s leads back to a folder that contains it: remove the link", dir)
		}
		images, folders, err := l.read(dir)
		if err != nil {
			return err
		}
		byFolder[dir] = images
		for _, name := range folders {
			if err := walk(filepath.Join(dir, name), append(parents, info)); err != nil {
				return err
			}
		}
		return nil
	}
	if err := walk(top, nil); err != nil {
		return nil, err
	}
	for _, dir := range slices.Sorted(maps.Keys(byFolder)) {
		paths = append(paths, byFolder[dir]...)
	}
	return paths, nil
}

// read returns the paths of a folder's images and the names of its folders, both sorted.
func (l *lister) read(dir string) (images, folders []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range entries {
		name := entry.Name()
		path, extension := filepath.Join(dir, name), strings.ToLower(filepath.Ext(name))
		if stray.Is(name) {
			continue
		}
		isImage, isFolder := slices.Contains(imageExtensions, extension), entry.IsDir()
		if entry.Type() == fs.ModeSymlink {
			target, err := os.Stat(path)
			// A broken link to an image fails when it is read. Any other may be a whole class, on a disk that is away.
			if err != nil && !isImage {
				return nil, nil, fmt.Errorf("following a link: %w", err)
			}
			isFolder = err == nil && target.IsDir()
		}
		switch {
		case isFolder:
			folders = append(folders, name)
		case isImage:
			images = append(images, path)
		case slices.Contains(unreadExtensions, extension):
			l.unread = append(l.unread, path)
		}
	}
	return images, folders, nil
}
