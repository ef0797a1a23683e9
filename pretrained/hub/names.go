package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strings"
	"unicode"
)

// Each of these becomes part of a path in the cache, whether a user or a server gave it.
var (
	repoPattern   = regexp.MustCompile(`^(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
	hashPattern   = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
)

// splitName separates "org/model@revision". The revision may also come from the Config.
func splitName(name, configured string) (repo, revision string, err error) {
	repo, revision, hasRevision := strings.Cut(name, "@")
	switch {
	case !repoPattern.MatchString(repo) || strings.Contains(repo, "--"): // the cache writes "/" as "--"
		return "", "", errors.New("it is neither a folder nor a model's name such as distilbert/distilgpt2")
	case hasRevision && revision == "":
		return "", "", errors.New(`no revision follows "@"`)
	case hasRevision && configured != "" && configured != revision:
		return "", "", fmt.Errorf("the name has the revision %q, and Config.Revision is %q: give only one", revision, configured)
	}
	revision = cmp.Or(revision, configured, "main")
	if !isLocal(revision) {
		return "", "", fmt.Errorf("the revision %q is not the name of a branch, a tag or a commit", revision)
	}
	return repo, revision, nil
}

// isLocal reports whether a name with slashes stays inside any folder that it is joined to.
func isLocal(name string) bool {
	return fs.ValidPath(name) && name != "." && !strings.ContainsFunc(name, func(r rune) bool { return r == '\\' || unicode.IsControl(r) })
}
