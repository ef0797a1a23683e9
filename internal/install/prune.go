package install

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gallop-ml/gallop/internal/home"
)

// A build is removed once it is neither among the most recently used nor used recently.
const (
	keepBuilds = 4
	keepFor    = 30 * 24 * time.Hour
)

// prune removes old builds that no program holds, and then what only they needed.
func (in *installer) prune() error {
	var errs []error
	builds := entries(in.path("builds"))
	slices.SortFunc(builds, func(a, b string) int { return lastUse(b).Compare(lastUse(a)) })
	for _, build := range builds[min(len(builds), keepBuilds):] {
		if time.Since(lastUse(build)) > keepFor {
			errs = append(errs, removeUnlessHeld(build))
		}
	}
	for _, link := range entries(in.path("runtimes")) {
		if _, err := os.Stat(link); errors.Is(err, os.ErrNotExist) {
			errs = append(errs, os.Remove(link))
		}
	}
	for _, download := range entries(in.path("libtorch")) {
		needs := func(build string) bool {
			dir, err := filepath.EvalSymlinks(filepath.Join(build, home.LibtorchLink))
			return err == nil && strings.HasPrefix(dir+"/", download+"/")
		}
		// A complete download with no build yet is one whose compilation failed: keep it a while.
		waiting := time.Since(modified(filepath.Join(download, completeMark))) < keepFor
		if !waiting && !slices.ContainsFunc(entries(in.path("builds")), needs) {
			_ = os.Remove(filepath.Join(download, completeMark)) // first, in case of an interruption
			errs = append(errs, os.RemoveAll(download))
		}
	}
	return errors.Join(errs...)
}

func removeUnlessHeld(build string) error {
	if f, err := os.OpenFile(filepath.Join(build, home.UseFile), os.O_RDWR, 0); err == nil {
		defer f.Close()
		if tryLock(f) != nil {
			return nil
		}
	} else if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return os.RemoveAll(build)
}

func lastUse(build string) time.Time { return modified(filepath.Join(build, home.UseFile)) }

func modified(name string) time.Time {
	info, err := os.Stat(name)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// entries returns the paths in dir, which need not exist.
func entries(dir string) []string {
	list, _ := os.ReadDir(dir)
	paths := make([]string, len(list))
	for i, entry := range list {
		paths[i] = filepath.Join(dir, entry.Name())
	}
	return paths
}
