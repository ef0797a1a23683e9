package hub

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// cache is one model's part of huggingface_hub's cache:
//
//	.locks/models--org--name/HASH.lock
//	models--org--name/blobs/HASH              a file's contents
//	models--org--name/snapshots/COMMIT/FILE   a link to a blob
//	models--org--name/.no_exist/COMMIT/FILE   says that the commit has no such file
//	models--org--name/refs/REVISION           holds a commit
type cache struct{ root, repo string }

func (c cache) folder() string { return "models--" + strings.ReplaceAll(c.repo, "/", "--") }

func (c cache) path(parts ...string) string {
	return filepath.Join(c.root, c.folder(), filepath.Join(parts...))
}

func (c cache) lockPath(hash string) string {
	return filepath.Join(c.root, ".locks", c.folder(), hash+".lock")
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// commit returns the commit that a revision was when last seen, or "".
func (c cache) commit(revision string) string {
	if commitPattern.MatchString(revision) {
		return revision
	}
	ref, _ := os.ReadFile(c.path("refs", revision))
	return commitPattern.FindString(strings.TrimSpace(string(ref)))
}

// wholeSnapshot returns the revision's folder if it has the wanted files, or else says what it lacks.
func (c cache) wholeSnapshot(ctx context.Context, revision string, wanted selection) (string, error) {
	commit := c.commit(revision)
	if commit == "" {
		return "", fmt.Errorf("the revision %q was never downloaded", revision)
	}
	s := snapshot{
		dir:   c.path("snapshots", commit),
		fetch: func(context.Context, ...string) error { return nil },
		missing: func(names ...string) error {
			if slices.ContainsFunc(names, func(name string) bool { return !c.knownAbsent(commit, name) }) {
				return fmt.Errorf("it lacks %s", strings.Join(names, " or "))
			}
			return absentFrom(commit, names)
		},
	}
	return s.dir, wanted.collect(ctx, s)
}

func absentFrom(commit string, names []string) error {
	return notFound("commit %s has no %s", commit, strings.Join(names, " or "))
}

func (c cache) knownAbsent(commit, name string) bool {
	return isFile(c.path(".no_exist", commit, name))
}

// noteAbsent only saves a request, so a cache that is read-only is no error.
func (c cache) noteAbsent(commit, name string) {
	_ = replaceFile(c.path(".no_exist", commit, name), "")
}

func (c cache) noteCommit(revision, commit string) error {
	if c.commit(revision) == commit {
		return nil
	}
	return replaceFile(c.path("refs", revision), commit)
}

// tag tells backup programs to skip the cache, if it can.
func (c cache) tag() {
	if path := filepath.Join(c.root, "CACHEDIR.TAG"); !isFile(path) {
		_ = replaceFile(path, "Signature: 8a477f597d28d172789f06886806bc55\n")
	}
}

// link puts a blob in a snapshot. The link is relative, so that the cache can be moved.
func (c cache) link(commit, name, hash string) error {
	path := c.path("snapshots", commit, name)
	target := strings.Repeat("../", 2+strings.Count(name, "/")) + "blobs/" + hash
	return replace(path, func(temporary string) error {
		err := symlink(target, temporary)
		if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.EPERM) {
			return os.Rename(c.path("blobs", hash), temporary) // as Python does on a disk without links
		}
		return err
	})
}

// symlink is a variable so that tests can play a file system that they cannot mount.
var symlink = os.Symlink

func replaceFile(path, text string) error {
	return replace(path, func(temporary string) error { return os.WriteFile(temporary, []byte(text), 0o666) })
}

// replace makes what create writes appear at path whole, or not at all.
func replace(path string, create func(temporary string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	temporary := filepath.Join(filepath.Dir(path), rand.Text()+".tmp")
	defer os.Remove(temporary)
	if err := create(temporary); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}
