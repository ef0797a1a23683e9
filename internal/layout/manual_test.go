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

// sources joins a folder's files that match a pattern, leaving out tests.
func sources(t *testing.T, dir, pattern string) (text string) {
	t.Helper()
	names, err := filepath.Glob(filepath.Join("../..", dir, pattern))
	require.NoError(t, err)
	for _, name := range names {
		if !strings.HasSuffix(name, "_test.go") {
			content, err := os.ReadFile(name)
			require.NoError(t, err)
			text += string(content)
		}
	}
	return text
}

func TestPackagesHaveAComment(t *testing.T) {
	for _, p := range packages(t) {
		assert.NotEmpty(t, p.Doc, "%s has no package comment", folder(p.ImportPath))
	}
}

func TestThePageOfErrorsQuotesRealMessages(t *testing.T) {
	code := sources(t, "csrc/src", "*/*.cpp")
	for _, p := range packages(t) {
		code += sources(t, folder(p.ImportPath), "*.go")
	}
	tables, _, found := strings.Cut(sources(t, "docs", "errors.md"), "## Testing for an error")
	require.True(t, found)
	quotes := regexp.MustCompile("(?m)^\\| `([^`]+)`").FindAllStringSubmatch(tables, -1)
	require.NotEmpty(t, quotes)
	for _, quote := range quotes {
		assert.True(t, strings.Contains(code, quote[1]), "no message says %q", quote[1])
	}
}
