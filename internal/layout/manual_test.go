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

// sources joins a folder's files that match a pattern, and are tests or are not.
func sources(t *testing.T, dir, pattern string, tests bool) (text string) {
	t.Helper()
	names, err := filepath.Glob(filepath.Join("../..", dir, pattern))
	require.NoError(t, err)
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") == tests {
			content, err := os.ReadFile(name)
			require.NoError(t, err)
			text += string(content)
		}
	}
	return text
}

func TestPackagesHaveACommentAndPublicOnesAnExample(t *testing.T) {
	for _, p := range packages(t) {
		dir := folder(p.ImportPath)
		assert.NotEmpty(t, p.Doc, "%s has no package comment", dir)
		if p.Name != "main" && !within(dir, "internal") && !within(dir, "examples") && !within(dir, "bench") {
			assert.True(t, strings.Contains(sources(t, dir, "*.go", true), "// Output:"), "%s has no runnable example", dir)
		}
	}
}

func TestThePageOfErrorsQuotesRealMessages(t *testing.T) {
	code := sources(t, "csrc/src", "*.cpp", false)
	for _, p := range packages(t) {
		code += sources(t, folder(p.ImportPath), "*.go", false)
	}
	tables, _, found := strings.Cut(sources(t, "docs", "errors.md", false), "## Testing for an error")
	require.True(t, found)
	quotes := regexp.MustCompile("(?m)^\\| `([^`]+)`").FindAllStringSubmatch(tables, -1)
	require.NotEmpty(t, quotes)
	for _, quote := range quotes {
		assert.True(t, strings.Contains(code, quote[1]), "no message says %q", quote[1])
	}
}
