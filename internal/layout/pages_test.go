package layout

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const root = "../.."

// pages returns the text of the README and of the manual, by their paths in the repository.
func pages(t *testing.T) map[string]string {
	t.Helper()
	all := map[string]string{}
	for _, pattern := range []string{"README.md", "docs/*.md", "docs/*/*.md"} {
		paths, err := filepath.Glob(filepath.Join(root, pattern))
		require.NoError(t, err)
		require.NotEmpty(t, paths, pattern)
		for _, path := range paths {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			all[strings.TrimPrefix(path, root+"/")] = string(text)
		}
	}
	return all
}

var (
	codeBlock   = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	codeSpan    = regexp.MustCompile("`[^`\n]+`")
	link        = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor = regexp.MustCompile(`[^\w -]`)
)

func prose(page string) string { return codeBlock.ReplaceAllString(page, "") }

func links(page string) [][]string {
	return link.FindAllStringSubmatch(codeSpan.ReplaceAllString(prose(page), ""), -1)
}

func anchors(page string) (all []string) {
	for _, h := range heading.FindAllStringSubmatch(prose(page), -1) {
		all = append(all, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
	}
	return all
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	all, inREADME := pages(t), map[string]bool{"README.md": true}
	for path, page := range all {
		for _, l := range links(page) {
			target := path
			if l[1] != "" {
				target = filepath.Join(filepath.Dir(path), l[1])
			}
			_, err := os.Stat(filepath.Join(root, target))
			if assert.NoError(t, err, "in %s", path) && l[2] != "" {
				assert.Contains(t, anchors(all[target]), l[2], "%s links to a heading that %s lacks", path, target)
			}
			inREADME[target] = inREADME[target] || path == "README.md"
		}
	}
	for path := range all {
		assert.True(t, inREADME[path], "the README does not list %s", path)
	}
}
