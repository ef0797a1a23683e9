package csrc_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"

	"github.com/gallop-ml/gallop/internal/native"
)

// specimens holds calls that are wrong, to show that these tests notice.
const specimens = "testdata/calls/calls.go"

var loadModule = sync.OnceValues(func() ([]*packages.Package, error) {
	return packages.Load(&packages.Config{Mode: packages.LoadSyntax}, module+"/...", "./"+filepath.Dir(specimens))
})

// load returns the calls of the shim outside tests. Those in tests may be wrong on purpose, and the
// shim checks them as they run.
func load(t *testing.T) (product, specimen []site) {
	t.Helper()
	all, err := loadModule()
	require.NoError(t, err)
	require.Zero(t, packages.PrintErrors(all))
	for _, s := range callSites(all) {
		if strings.HasSuffix(s.where.Filename, specimens) {
			specimen = append(specimen, s)
		} else {
			product = append(product, s)
		}
	}
	return product, specimen
}

// signatures asks the shim for the parameters of each of its functions.
func signatures() map[string][]string {
	all := map[string][]string{}
	for pair := range slices.Chunk(native.NewFunc("runtime.signatures").Call(), 2) {
		params := []string{}
		for _, param := range pair.List(1) {
			params = append(params, param.(string))
		}
		all[pair.String(0)] = params
	}
	return all
}

// complaint says what is wrong with a call, if anything.
func complaint(s site, defined map[string][]string) string {
	params, ok := defined[s.function]
	switch {
	case s.problem != "":
		return s.function + ": " + s.problem
	case !ok:
		return s.function + ": the shim has no such function"
	case !fit(params, s.args):
		return fmt.Sprintf("%s takes %v, not %v", s.function, params, s.args)
	}
	return ""
}

func fit(params, args []string) bool {
	// A buffer goes beside the arguments, so it has no place among them.
	withoutBytes := func(list []string) []string {
		return slices.DeleteFunc(slices.Clone(list), func(kind string) bool { return kind == "bytes" })
	}
	if len(params)-len(withoutBytes(params)) != len(args)-len(withoutBytes(args)) {
		return false
	}
	params, args = withoutBytes(params), withoutBytes(args)
	for i, param := range params {
		if each, isRest := strings.CutPrefix(param, "..."); isRest {
			return !slices.ContainsFunc(args[i:], func(arg string) bool { return !accepts(each, strings.TrimPrefix(arg, "...")) })
		}
		if i == len(args) || strings.HasPrefix(args[i], "...") || !accepts(param, args[i]) {
			return false
		}
	}
	return len(params) == len(args)
}

// accepts is false for an argument of an interface type, unless the parameter takes anything.
func accepts(param, arg string) bool {
	switch {
	case strings.HasPrefix(param, "?"):
		return arg == "nil" || accepts(param[1:], strings.TrimPrefix(arg, "?"))
	case strings.HasPrefix(param, "[]"):
		return strings.HasPrefix(arg, "[]") && accepts(param[2:], arg[2:])
	case param == "scalar":
		return arg == "bool" || arg == "int" || arg == "float"
	}
	return param == arg || param == "any"
}

// Many of these calls run only on a GPU. Two arguments of one kind in the wrong order go unnoticed.
func TestGoPassesEachFunctionWhatItTakes(t *testing.T) {
	sites, _ := load(t)
	defined := signatures()
	for _, s := range sites {
		if text := complaint(s, defined); text != "" {
			t.Errorf("%v: %s", s.where, text)
		}
	}
}

func TestWrongCallsAreNoticed(t *testing.T) {
	_, sites := load(t)
	defined := signatures()
	complaints := map[int]string{}
	for _, s := range sites {
		complaints[s.where.Line] += complaint(s, defined)
	}
	text, err := os.ReadFile(specimens)
	require.NoError(t, err)
	require.NotEmpty(t, sites)
	for i, line := range strings.Split(string(text), "\n") {
		if _, want, wrong := strings.Cut(line, "// wrong: "); wrong {
			assert.Contains(t, complaints[i+1], want, line)
		} else {
			assert.Empty(t, complaints[i+1], line)
		}
	}
}

func TestEveryFunctionIsCalled(t *testing.T) {
	sites, _ := load(t)
	unused := signatures()
	for _, s := range sites {
		delete(unused, s.function)
	}
	all, _ := loadModule()
	for _, pkg := range all { // a few functions are there for tests alone
		tests, err := filepath.Glob(filepath.Join(pkg.Dir, "*_test.go"))
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(`NewFunc\("(.*?)"\)`).FindAllStringSubmatch(read(t, tests), -1) {
			delete(unused, match[1])
		}
	}
	assert.Empty(t, unused, "no Go code names these functions of the shim")
}

// The types of a file that this platform does not build are unknown, so its calls would go unchecked.
func TestFilesForOtherPlatformsDoNotCallTheShim(t *testing.T) {
	all, err := loadModule()
	require.NoError(t, err)
	for _, pkg := range all {
		names := []string{"NewFunc"}
		for _, name := range pkg.Types.Scope().Names() {
			if pkg.Types.Scope().Lookup(name).Type().String() == "*"+nativePath+".Func" {
				names = append(names, name)
			}
		}
		call := regexp.MustCompile(`\b(` + strings.Join(names, "|") + `)[.,()]`)
		assert.Empty(t, call.FindAllString(read(t, pkg.IgnoredFiles), -1), pkg.IgnoredFiles)
	}
}

func read(t *testing.T, names []string) (text string) {
	t.Helper()
	for _, name := range names {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		text += string(content)
	}
	return text
}
