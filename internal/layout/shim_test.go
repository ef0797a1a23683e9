package layout

import (
	"io/fs"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/csrc"
)

// eachShimFile passes each C++ file under csrc/src to check, without its comments. It leaves out the
// stand-ins for other projects' headers.
func eachShimFile(t *testing.T, check func(folder, name, code string)) {
	t.Helper()
	comment := regexp.MustCompile(`//.*`)
	require.NoError(t, fs.WalkDir(csrc.Sources, "src", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || strings.Contains(name, "_stubs/") {
			return err
		}
		code, err := csrc.Sources.ReadFile(name)
		check(strings.TrimPrefix(path.Dir(name), "src/"), name, comment.ReplaceAllString(string(code), ""))
		return err
	}))
}

// The build takes only src/*/*.cpp, and compiles several folders as one file.
func TestEachFolderOfTheShimIsOneNamespace(t *testing.T) {
	opened := regexp.MustCompile(`namespace gallop::([\w:]+) \{`)
	eachShimFile(t, func(folder, name, code string) {
		namespaces := opened.FindAllStringSubmatch(code, -1)
		assert.NotEmpty(t, namespaces, "%s must open the namespace gallop::%s", name, folder)
		for _, namespace := range namespaces {
			assert.Equal(t, folder, namespace[1], name)
		}
	})
}

// libtorch has both styles, so this looks only at what a file defines outside its classes.
func TestTheShimsFunctionsAreInSnakeCase(t *testing.T) {
	camelCase := regexp.MustCompile(`(?m)^\w[^(=\n]*[ :*&][a-z]+[A-Z]\w*\(`)
	eachShimFile(t, func(_, name, code string) { assert.Empty(t, camelCase.FindAllString(code, -1), name) })
}

// privateNames matches the ways in which libtorch marks something as its own, and tests of its version.
// An operator such as at::_fused_adam_ is not among them: it has a schema, as every operator does.
var privateNames = regexp.MustCompile(`\b(impl|detail|internal|native|raw)::\w+|\bunsafe[A-Z_]\w*|(\.|->)_[a-z]\w*\(|__has_include|TORCH_VERSION_\w+`)

var (
	includes       = regexp.MustCompile(`#include <((?:ATen|c10|torch)/.*)>`)
	privateHeaders = regexp.MustCompile(`/(impl|detail|native|cuda)/|_native\.h$|^torch/csrc/`)
	// These are for writing autograd functions and backends, although they lie among the private ones.
	extensionHeaders = regexp.MustCompile(`^torch/csrc/(autograd/(autograd|custom_function)\.h|distributed/c10d/(Backend|ProcessGroup|\w*Store)\.hpp)$`)
)

func privateParts(code string) []string {
	found := privateNames.FindAllString(code, -1)
	for _, include := range includes.FindAllStringSubmatch(code, -1) {
		if header := include[1]; privateHeaders.MatchString(header) && !extensionHeaders.MatchString(header) {
			found = append(found, header)
		}
	}
	return found
}

func TestOnlyCompatUsesLibtorchsPrivateParts(t *testing.T) {
	inCompat := ""
	eachShimFile(t, func(folder, name, code string) {
		if folder == "compat" {
			inCompat += code
		} else {
			assert.Empty(t, privateParts(code), "%s must reach these through a header in csrc/src/compat", name)
		}
	})
	assert.Subset(t, privateParts(inCompat), []string{"impl::hooks", "unsafeGetTensorImpl", "._version(", "torch/csrc/autograd/engine.h"},
		"the patterns have stopped matching")
}
