package layout

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A Go block of the manual is a whole program if it begins with "package main". So are all of the tutorial's together.
// Any other is a fragment: declarations and statements, which may use the packages below without importing them, and
// whatever testdata/given.txt declares for every page or for that one.
var standardPackages = strings.Fields("context errors fmt iter log log/slog math math/rand/v2 os path/filepath slices time")

// compiler checks types against the compiled packages.
type compiler struct {
	files    *token.FileSet
	importer types.Importer
	imports  string // of all that a fragment may use
}

func newCompiler(t *testing.T) *compiler {
	paths := slices.Concat(standardPackages, []string{module + "/internal/native"})
	for _, p := range packages(t) {
		if p.Name != "main" && !regexp.MustCompile(`/(internal|examples|bench|csrc)\b`).MatchString(p.ImportPath) {
			paths = append(paths, p.ImportPath)
		}
	}
	list := []string{"list", "-export", "-deps", "-f", "{{.ImportPath}}={{.Export}}", "flag", "net/http"}
	output, err := exec.Command("go", append(list, paths...)...).Output()
	require.NoError(t, err)
	exports := map[string]string{}
	for line := range strings.Lines(string(output)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), "=")
		exports[path] = file
	}
	c := &compiler{files: token.NewFileSet()}
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for _, path := range paths {
		c.imports += fmt.Sprintf("import %q\n", path)
	}
	return c
}

var unused = regexp.MustCompile(`declared and not used|imported.* and not used`)

func (c *compiler) check(allowUnused bool, files ...*ast.File) (err error) {
	config := types.Config{Importer: c.importer, Error: func(problem error) {
		if !allowUnused || !unused.MatchString(problem.Error()) {
			err = errors.Join(err, problem)
		}
	}}
	_, _ = config.Check("main", c.files, files, nil) // it reports through Error
	return err
}

func (c *compiler) program(source string) error {
	file, err := parser.ParseFile(c.files, "main.go", source, 0)
	if err != nil {
		return err
	}
	return c.check(false, file)
}

// declaration matches what cannot stand inside a function, and the types that those parts may use.
var declaration = regexp.MustCompile(`(?ms)^(?:import|type|func) (?:[^\n]*[({](?: //[^\n]*)?\n.*?^[)}]|[^\n]*)$`)

// fragment takes each given declaration whose name the fragment, or an earlier one, has not taken.
func (c *compiler) fragment(source string, given ...string) error {
	declarations := slices.DeleteFunc(declaration.FindAllString(source, -1), func(d string) bool { return strings.Contains(c.imports, d+"\n") })
	statements := declaration.ReplaceAllString(source, "")
	whole := fmt.Sprintf("%s\nfunc _() error {\n%s\nreturn nil\n}", strings.Join(declarations, "\n"), statements)

	var files []*ast.File
	taken := map[string]bool{}
	for _, text := range append([]string{whole}, given...) {
		file, err := parser.ParseFile(c.files, "", "package main\n"+c.imports+text, 0)
		if err != nil {
			return err
		}
		file.Decls = slices.DeleteFunc(file.Decls, func(d ast.Decl) bool { return taken[nameOf(d)] })
		for _, d := range file.Decls {
			taken[nameOf(d)] = nameOf(d) != ""
		}
		files = append(files, file)
	}
	return c.check(true, files...)
}

// nameOf returns the first name that a declaration gives, and for a method that of its type too.
func nameOf(d ast.Decl) string {
	if f, ok := d.(*ast.FuncDecl); ok {
		if f.Recv != nil {
			return types.ExprString(f.Recv.List[0].Type) + "." + f.Name.Name
		}
		return f.Name.Name
	}
	switch spec := d.(*ast.GenDecl).Specs[0].(type) {
	case *ast.TypeSpec:
		return spec.Name.Name
	case *ast.ValueSpec:
		return spec.Names[0].Name
	}
	return ""
}

// givens returns the sections of testdata/given.txt, each of which begins with "-- NAME --".
func givens(t *testing.T) map[string]string {
	text, err := os.ReadFile(filepath.Join("testdata", "given.txt"))
	require.NoError(t, err)
	sections := map[string]string{}
	for _, section := range strings.Split("\n"+string(text), "\n-- ")[1:] {
		name, declarations, _ := strings.Cut(section, " --\n")
		sections[name] = declarations
	}
	return sections
}

func TestTheManualsGoCompiles(t *testing.T) {
	c, given := newCompiler(t), givens(t)
	for path, page := range pages(t) {
		var blocks []string
		for _, block := range codeBlock.FindAllStringSubmatch(page, -1) {
			if block[1] == "go" {
				blocks = append(blocks, block[2])
			}
		}
		if path == "docs/tutorial.md" {
			blocks = []string{strings.Join(blocks, "")}
		}
		for _, block := range blocks {
			if strings.HasPrefix(block, "package main") {
				assert.NoError(t, c.program(block), "a program in %s", path)
			} else {
				assert.NoError(t, c.fragment(block, given[path], given["every page"]), "in %s:\n%s", path, block)
			}
		}
	}
}

func TestAWrongSnippetIsNoticed(t *testing.T) {
	c := newCompiler(t)
	require.NoError(t, c.fragment("y := x.ReLU()\n", "var x *torch.Tensor"))
	for source, want := range map[string]string{
		"y := x.Relu()\n":                     "x.Relu undefined",
		"y := x.Add(1)\n":                     "cannot use 1",
		"func f() {\n\tnn.NewLinear(1)\n}\n":  "not enough arguments",
		"type T struct{ L *nn.Dense }\n":      "undefined: nn.Dense",
		"for range 3 {\n\t...\n}\n":           "expected statement",
		"_ = gallop.Config{Precisions: 16}\n": "unknown field",
	} {
		require.ErrorContains(t, c.fragment(source, "var x *torch.Tensor"), want)
	}
	require.ErrorContains(t, c.program("package main\n\nimport \"os\"\n\nfunc main() {}\n"), "not used")
}
