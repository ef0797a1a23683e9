package layout

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A reader takes the header of an if or a switch for a question, and misses an effect that hides there.
func TestHeadersAssignOnlyWhatTheyTest(t *testing.T) {
	eachGoFile(t, func(files *token.FileSet, file *ast.File) {
		for _, init := range untestedInits(file) {
			t.Errorf("%s: the header does something that it does not test: give that a line of its own", files.Position(init.Pos()))
		}
	})
}

// eachGoFile parses every Go file of every module.
func eachGoFile(t *testing.T, visit func(*token.FileSet, *ast.File)) {
	t.Helper()
	const root = "../.."
	files := token.NewFileSet()
	var parsed []string
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != root && (strings.HasPrefix(entry.Name(), ".") || path == filepath.Join(root, "build")):
			return fs.SkipDir
		case entry.IsDir() || filepath.Ext(path) != ".go":
			return nil
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		parsed = append(parsed, path)
		visit(files, file)
		return nil
	})
	require.NoError(t, err)
	// Another module, a generated file and a test: `go list` would have left out the first and the last.
	for _, name := range []string{"examples/finetune/main.go", "torch/operators_gen.go", "internal/layout/headers_test.go"} {
		assert.Contains(t, parsed, filepath.Join(root, name))
	}
}

func TestTheRuleForHeaders(t *testing.T) {
	for statement, allowed := range map[string]bool{
		"if c {}":                                      true,
		"if err := f(); err != nil {}":                 true,
		"if v, ok := m[k]; ok {}":                      true,
		"if s.x, err = f(); err != nil {}":             true,
		"if a, b := f(), g(); a < b {}":                true,
		"if s.n++; s.n > 1 {}":                         true,
		"if m[k] += 2; full(m[k]) {}":                  true,
		"if p := f(); p.ready {}":                      true,
		"if n := f(); c {} else if n > 0 {}":           true,
		"switch n := f(); n {}":                        true,
		"switch n := f(); { case c: ; case n > 0: }":   true,
		"switch v := f(); w := v.(type) { case int: }": true,

		"if x.Free(); err != nil {}":                  false,
		"if x.Free(); x.Freed() {}":                   false,
		"if done <- x; x > 0 {}":                      false,
		"if n++; c {}":                                false,
		"if n := f(); c { use(n) }":                   false,
		"if a, b := f(); c {}":                        false,
		"if _ = f(); c {}":                            false,
		"if a, b = x, y; c {}":                        false,
		"if a, b = x, y; a {}":                        false,
		"if s.a = x; s.b {}":                          false,
		"if a = x; s.a {}":                            false,
		"if c {} else if f(); d {}":                   false,
		"if n := f(); c {} else { if n > 0 {} }":      false,
		"go func() { if f(); c {} }()":                false,
		"switch f(); n {}":                            false,
		"switch n := f(); { case c: use(n) }":         false,
		"switch n := f(); v.(type) { default: g(n) }": false,
	} {
		file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func _() { "+statement+" }", 0)
		require.NoError(t, err, statement)
		assert.Equal(t, allowed, len(untestedInits(file)) == 0, statement)
	}
}

// untestedInits returns the init statements of if and switch headers that break the rule of assignsOnlyWhatIsTested.
func untestedInits(file *ast.File) (found []ast.Stmt) {
	for node := range ast.Preorder(file) {
		init, tests := header(node)
		if init != nil && !assignsOnlyWhatIsTested(init, tests) {
			found = append(found, init)
		}
	}
	return found
}

// header returns the init statement of an if or a switch, and all that chooses among its branches.
func header(node ast.Node) (init ast.Stmt, tests []ast.Node) {
	switch s := node.(type) {
	case *ast.IfStmt:
		for branch := s; branch != nil; branch, _ = branch.Else.(*ast.IfStmt) {
			tests = append(tests, branch.Cond)
		}
		return s.Init, tests
	case *ast.SwitchStmt:
		if s.Tag != nil {
			tests = append(tests, s.Tag)
		}
		for _, clause := range s.Body.List {
			for _, value := range clause.(*ast.CaseClause).List {
				tests = append(tests, value)
			}
		}
		return s.Init, tests
	case *ast.TypeSwitchStmt:
		return s.Init, []ast.Node{s.Assign}
	}
	return nil, nil
}

// assignsOnlyWhatIsTested reports whether init is an assignment, each of whose right-hand sides
// gives a value that is tested. The results of one call come together, so one of them is enough.
func assignsOnlyWhatIsTested(init ast.Stmt, tests []ast.Node) bool {
	tested := func(target ast.Expr) bool {
		return slices.ContainsFunc(tests, func(test ast.Node) bool { return mentions(test, target) })
	}
	switch s := init.(type) {
	case *ast.IncDecStmt:
		return tested(s.X)
	case *ast.AssignStmt:
		if len(s.Rhs) == 1 {
			return slices.ContainsFunc(s.Lhs, tested)
		}
		return !slices.ContainsFunc(s.Lhs, func(target ast.Expr) bool { return !tested(target) })
	}
	return false
}

func mentions(within ast.Node, target ast.Expr) (found bool) {
	ast.Inspect(within, func(node ast.Node) bool {
		if e, ok := node.(ast.Expr); ok && types.ExprString(e) == types.ExprString(target) {
			found = true
		}
		if selector, ok := node.(*ast.SelectorExpr); ok { // the field in s.a is not the variable a
			found = found || mentions(selector.X, target)
			return false
		}
		return true
	})
	return found
}
