package layout

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A variable that another package fills in is an import that points up, where no test of imports sees it.
func TestNoPackageAssignsAnothersVariable(t *testing.T) {
	eachGoFile(t, func(files *token.FileSet, file *ast.File) {
		if strings.HasSuffix(files.Position(file.Pos()).Filename, "_test.go") {
			return
		}
		for _, target := range foreignAssignments(file) {
			t.Errorf("%s: %s is another package's: give that package a function or an interface", files.Position(target.Pos()), types.ExprString(target))
		}
	})
}

func TestTheRuleForVariables(t *testing.T) {
	for body, found := range map[string]int{
		"part.Load = f":        1,
		"x, other.Save = 1, f": 1,
		"x = part.Load":        0,
		"s.part.Load = f":      0,
		"os.Args = nil":        0,
	} {
		source := `package p; import ("os"; "` + module + `/internal/part"; other "` + module + `/torch"); func _() { ` + body + " }"
		file, err := parser.ParseFile(token.NewFileSet(), "", source, parser.SkipObjectResolution)
		require.NoError(t, err, body)
		assert.Len(t, foreignAssignments(file), found, body)
	}
}

// foreignAssignments returns what a file assigns in this module's other packages.
func foreignAssignments(file *ast.File) (targets []ast.Expr) {
	imported := map[string]bool{}
	for _, spec := range file.Imports {
		importPath := strings.Trim(spec.Path.Value, `"`)
		name := path.Base(importPath)
		if spec.Name != nil {
			name = spec.Name.Name
		}
		imported[name] = strings.HasPrefix(importPath, module)
	}
	for node := range ast.Preorder(file) {
		assignment, ok := node.(*ast.AssignStmt)
		if !ok {
			continue
		}
		for _, target := range assignment.Lhs {
			selector, ok := target.(*ast.SelectorExpr)
			if !ok {
				continue
			}
			if name, ok := selector.X.(*ast.Ident); ok && imported[name.Name] {
				targets = append(targets, target)
			}
		}
	}
	return targets
}
