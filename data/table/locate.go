package table

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/gallop-ml/gallop/data/internal/stray"
	"github.com/gallop-ml/gallop/internal/storage"
)

// folder is the part of a [storage.Folder] that reading needs, which a web server has too.
type folder interface {
	Open(ctx context.Context, name string) (storage.File, error)
	Location(name string) string
	Close() error
}

// store connects to the folder that holds a table's files.
type store func(context.Context) (folder, error)

func storeAt(location string) store {
	return func(ctx context.Context) (folder, error) { return storage.Open(ctx, location) }
}

var (
	webPattern = regexp.MustCompile(`(?i)^https?://`)
	// Compressions that cannot be read are here too, so that such a shard is refused and not left out.
	shardPattern   = regexp.MustCompile(`(?i)\.(jsonl|ndjson|parquet|pq)$|\.(jsonl?|ndjson|parquet)\.(gz|gzip|zstd?|bz2|xz|zip)$`)
	jsonPattern    = regexp.MustCompile(`(?i)\.json$`)
	trainPattern   = regexp.MustCompile(`(?i)(^|[^a-z])train(ing)?[^a-z]`)
	heldOutPattern = regexp.MustCompile(`(?i)(^|[^a-z])(test|val|valid|validation|dev|eval)[^a-z]`)
)

// locate returns the names of a location's files, sorted, and the store that they are in.
func locate(ctx context.Context, location string) (store, []string, error) {
	if webPattern.MatchString(location) {
		web, err := openWeb(ctx, location)
		return func(context.Context) (folder, error) { return web, nil }, []string{""}, err
	}
	if location == "" {
		return nil, nil, errors.New("the table's location is empty: give a file, a folder, a pattern or a URL")
	}
	parent, name := storage.Split(location)
	found, err := isFile(ctx, location)
	if found || err != nil {
		return storeAt(parent), []string{name}, err
	}
	base, pattern := splitPattern(location)
	names, err := list(ctx, base, pattern)
	if err != nil {
		return nil, nil, err
	}
	shards := chooseShards(names, pattern != "")
	shown := storage.Redact(location)
	if len(names) == 0 {
		return nil, nil, fmt.Errorf("there are no files at %s: %w", shown, fs.ErrNotExist)
	}
	if len(shards) == 0 {
		return nil, nil, fmt.Errorf("%s has no .jsonl, .jsonl.gz or .parquet files, only others such as %s: name a file, or give a pattern", shown, names[0])
	}
	if pattern == "" {
		err = checkOneSplit(shown, shards)
	}
	return storeAt(base), shards, err
}

func isFile(ctx context.Context, location string) (bool, error) {
	if local, ok := storage.LocalPath(location); ok {
		info, err := os.Stat(local)
		if errors.Is(err, fs.ErrNotExist) {
			return false, nil
		}
		return err == nil && !info.IsDir(), err
	}
	parent, name := storage.Split(location)
	if name == "" {
		return false, nil
	}
	folder, err := storage.Open(ctx, parent)
	if err != nil {
		return false, err
	}
	defer folder.Close()
	file, err := folder.Open(ctx, name)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer file.Close()
	return file.Size() > 0 || shardPattern.MatchString(name), nil // some stores mark a folder with an empty object
}

// splitPattern returns the folder at which a pattern begins, and the rest. That is "" for a plain folder.
func splitPattern(location string) (base, pattern string) {
	const wildcards = "*?[{"
	if local, ok := storage.LocalPath(location); ok {
		if _, err := os.Stat(local); err == nil || !strings.ContainsAny(local, wildcards) {
			return local, ""
		}
		return doublestar.SplitPattern(strings.TrimRight(local, "/"))
	}
	u, err := url.Parse(location)
	if err != nil || !strings.ContainsAny(u.Path, wildcards) {
		return location, ""
	}
	u.Path, pattern = doublestar.SplitPattern(strings.TrimRight(u.Path, "/"))
	u.RawPath = ""
	return u.String(), pattern
}

// list returns the files under base that match a pattern, or lie in a folder that does.
func list(ctx context.Context, base, pattern string) ([]string, error) {
	if !doublestar.ValidatePattern(pattern) {
		return nil, fmt.Errorf("there are no files at %s, and %q is not a valid pattern", storage.Redact(storage.Join(base, pattern)), pattern)
	}
	folder, err := storage.Open(ctx, base)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	var names []string
	var walk func(dir string, matched bool) error
	walk = func(dir string, matched bool) error {
		entries, err := folder.List(ctx, dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			name := path.Join(dir, entry.Name)
			matches := matched || doublestar.MatchUnvalidated(pattern, name)
			mayHoldMatches := strings.Contains(pattern, "**") || strings.Count(name, "/") < strings.Count(pattern, "/")
			switch {
			case stray.Is(entry.Name) || strings.HasPrefix(entry.Name, "_"): // as Spark and Arrow do
			case entry.IsDir && (matches || mayHoldMatches):
				if err := walk(name, matches); err != nil {
					return err
				}
			case !entry.IsDir && matches:
				names = append(names, name)
			}
		}
		return nil
	}
	err = walk("", pattern == "")
	slices.Sort(names)
	return names, err
}

// chooseShards leaves out stray files. Beside other shards a .json file is a description of them.
func chooseShards(names []string, byPattern bool) []string {
	for _, kind := range []*regexp.Regexp{shardPattern, jsonPattern} {
		shards := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !kind.MatchString(name) })
		if len(shards) > 0 {
			return shards
		}
	}
	if byPattern {
		return names
	}
	return nil
}

// checkOneSplit keeps a downloaded data set's test rows out of training.
func checkOneSplit(location string, names []string) error {
	train := slices.IndexFunc(names, func(name string) bool { return trainPattern.MatchString(name) && !heldOutPattern.MatchString(name) })
	heldOut := slices.IndexFunc(names, heldOutPattern.MatchString)
	if train < 0 || heldOut < 0 {
		return nil
	}
	return fmt.Errorf("%s holds more than one split, in %s and %s: choose with a pattern such as **/train*, or add /** to read them all",
		location, names[train], names[heldOut])
}
