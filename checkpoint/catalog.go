package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/storage"
)

// markerSuffix names a file beside a checkpoint's folder while that is being written or removed. It
// tells such a folder, which is safe to delete, from a checkpoint that has lost its manifest.
const markerSuffix = ".incomplete"

// slot is a checkpoint's folder. A step that is saved again gets a new one, so that the old one
// stays whole until then.
type slot struct{ step, attempt int }

var slotName = regexp.MustCompile(`^step-(\d{8,18})(?:-(\d{1,9}))?$`)

func parseSlot(name string) (s slot, ok bool) {
	match := slotName.FindStringSubmatch(name)
	if match == nil {
		return s, false
	}
	s.step, _ = strconv.Atoi(match[1])
	s.attempt, _ = strconv.Atoi(cmp.Or(match[2], "1"))
	return s, s.dir() == name
}

func (s slot) dir() string {
	if s.attempt > 1 {
		return fmt.Sprintf("step-%08d-%d", s.step, s.attempt)
	}
	return fmt.Sprintf("step-%08d", s.step)
}

// catalog is what a store's folder holds.
type catalog struct {
	committed []slot // newest first; they may be damaged
	abandoned []slot
	unmark    []slot // committed, with a marker left over
}

func readCatalog(ctx context.Context, folder storage.Folder) (c catalog, err error) {
	entries, err := folder.List(ctx, "")
	if err != nil {
		return c, err
	}
	for _, entry := range entries {
		name, marked := strings.CutSuffix(entry.Name, markerSuffix)
		s, ok := parseSlot(name)
		switch {
		case !ok:
		case !marked:
			c.committed = append(c.committed, s)
		default:
			whole, err := hasManifest(ctx, folder, s.dir())
			if err != nil {
				return c, err
			}
			if whole {
				c.unmark = append(c.unmark, s)
			} else {
				c.abandoned = append(c.abandoned, s)
			}
		}
	}
	c.committed = slices.DeleteFunc(c.committed, func(s slot) bool { return slices.Contains(c.abandoned, s) })
	slices.SortFunc(c.committed, func(a, b slot) int { return cmp.Or(b.step-a.step, b.attempt-a.attempt) })
	return c, nil
}

func hasManifest(ctx context.Context, folder storage.Folder, dir string) (bool, error) {
	entries, err := folder.List(ctx, dir)
	return slices.ContainsFunc(entries, func(e storage.Entry) bool { return e.Name == manifestFile }), err
}

// checkpointsAt returns the folders of the checkpoints at a location, newest first. If the location
// is itself a checkpoint, that is "".
func checkpointsAt(ctx context.Context, folder storage.Folder) ([]string, error) {
	_, name := storage.Split(strings.TrimRight(folder.Location(""), "/"))
	_, named := parseSlot(name)
	single, err := hasManifest(ctx, folder, "")
	if single || named || err != nil {
		return []string{""}, err
	}
	c, err := readCatalog(ctx, folder)
	var dirs []string
	for _, s := range c.committed {
		dirs = append(dirs, s.dir())
	}
	return dirs, err
}

// mark writes a token, which may be empty, by which another rank can tell that it sees the same folder.
func mark(ctx context.Context, folder storage.Folder, s slot, token string) error {
	return storage.WriteFile(ctx, folder, s.dir()+markerSuffix, []byte(token))
}

// erase removes a marked slot, in an order that a crash cannot turn into a damaged checkpoint.
func erase(ctx context.Context, folder storage.Folder, s slot, keepMarker bool) error {
	names := []string{path.Join(s.dir(), manifestFile), s.dir()}
	if !keepMarker {
		names = append(names, s.dir()+markerSuffix)
	}
	for _, name := range names {
		if err := folder.Remove(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

// clear removes what killed jobs left behind.
func (c catalog) clear(ctx context.Context, folder storage.Folder) (err error) {
	for _, s := range c.abandoned {
		err = errors.Join(err, erase(ctx, folder, s, false))
	}
	for _, s := range c.unmark {
		err = errors.Join(err, folder.Remove(ctx, s.dir()+markerSuffix))
	}
	return err
}
