package nn

import (
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// asFilePath lets a file glob match a module's path. A map key may hold a slash, so the two swap.
var asFilePath = strings.NewReplacer(".", "/", "/", ".")

// Match yields the modules whose paths fit a pattern of [Wrap]'s, a shared one under each such path. It panics
// with a *torch.Error if there is none.
func Match(model any, pattern string) iter.Seq2[string, any] {
	fitting := survey(model).match(&settings{of: "Match"}, pattern)
	return func(yield func(string, any) bool) {
		for _, m := range fitting {
			if !yield(m.name, m.module) {
				return
			}
		}
	}
}

// match returns the modules whose paths fit a pattern of [Wrap]'s, and fails if there is none.
func (inv *inventory) match(s *settings, pattern string) (fitting []namedModule) {
	glob := asFilePath.Replace(pattern)
	if !doublestar.ValidatePattern(glob) {
		s.fail("%q is not a valid pattern: a bracket or a brace is not closed", pattern)
	}
	for _, m := range inv.modules {
		// The model has no name, which a glob's * would match.
		if m.name == "" && pattern != "" && pattern != "**" {
			continue
		}
		if doublestar.MatchUnvalidated(glob, asFilePath.Replace(m.name)) {
			fitting = append(fitting, m)
		}
	}
	if len(fitting) == 0 {
		s.fail("no module fits %q; the paths are %s", pattern, abridge(inv.pathPatterns()))
	}
	return fitting
}

var index = regexp.MustCompile(`\b\d+\b`)

// pathPatterns returns the modules' paths with * for each index, so that all blocks take one entry.
func (inv *inventory) pathPatterns() (patterns []string) {
	for _, m := range inv.modules {
		if pattern := fmt.Sprintf("%q", index.ReplaceAllString(m.name, "*")); !slices.Contains(patterns, pattern) {
			patterns = append(patterns, pattern)
		}
	}
	return patterns
}

// abridge keeps a list of names short enough for an error.
func abridge(names []string) string {
	const shown = 12
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
