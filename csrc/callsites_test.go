package csrc_test

// This file finds what Go passes to each function of the shim. It follows each result of
// native.NewFunc through variables and into helpers, up to the call. Whatever it cannot follow, it
// reports.

import (
	"go/ast"
	"go/constant"
	"go/token"
	"go/types"
	"maps"
	"slices"
	"strings"

	"golang.org/x/tools/go/ast/inspector"
	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/go/types/typeutil"
)

const (
	module     = "github.com/gallop-ml/gallop"
	nativePath = module + "/internal/native"
)

// site is one way in which Go calls a function of the shim.
type site struct {
	function string
	where    token.Position // of the use that is nearest to NewFunc, since a helper serves many
	args     []string       // in the words of wire_type_of in core/wire.h
	problem  string         // why args is unknown
}

type program struct {
	types.Info
	files    *token.FileSet
	uses     map[types.Object][]inspector.Cursor
	bodies   map[types.Object]*ast.BlockStmt
	assigned map[types.Object]bool // after its declaration
	sites    []site
}

// arguments holds what the parameters of the helpers on the way to a call were given.
type arguments map[types.Object]argument

type argument struct {
	kinds    []string // one, unless the parameter is variadic
	variadic bool
	literal  *ast.FuncLit
}

func callSites(all []*packages.Package) []site {
	p := &program{
		Info:  types.Info{Types: map[ast.Expr]types.TypeAndValue{}, Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{}},
		files: all[0].Fset, uses: map[types.Object][]inspector.Cursor{}, bodies: map[types.Object]*ast.BlockStmt{}, assigned: map[types.Object]bool{},
	}
	var syntax []*ast.File
	var newFunc types.Object
	for _, pkg := range all {
		maps.Copy(p.Types, pkg.TypesInfo.Types)
		maps.Copy(p.Defs, pkg.TypesInfo.Defs)
		maps.Copy(p.Uses, pkg.TypesInfo.Uses)
		syntax = append(syntax, pkg.Syntax...)
		if pkg.PkgPath == nativePath {
			newFunc = pkg.Types.Scope().Lookup("NewFunc")
		}
	}
	for c := range inspector.New(syntax).Root().Preorder() {
		switch node := c.Node().(type) {
		case *ast.Ident:
			p.uses[p.Uses[node]] = append(p.uses[p.Uses[node]], c)
		case *ast.FuncDecl:
			p.bodies[p.Defs[node.Name]] = node.Body
		case *ast.AssignStmt:
			for _, target := range node.Lhs {
				if element, ok := target.(*ast.IndexExpr); ok {
					target = element.X
				}
				p.assigned[p.object(target)] = true
			}
		}
	}
	for _, use := range p.uses[newFunc] {
		if _, qualified := use.Parent().Node().(*ast.SelectorExpr); qualified {
			use = use.Parent()
		}
		s := site{function: "NewFunc", where: p.files.Position(use.Node().Pos())}
		if call := callOf(use); call != nil && p.Types[call.Args[0]].Value != nil {
			s.function = constant.StringVal(p.Types[call.Args[0]].Value)
			p.follow(s, use.Parent(), nil)
		} else {
			p.giveUp(s, "the name is not a constant")
		}
	}
	return p.sites
}

// callOf returns the call of the function at c, or nil if that is only mentioned.
func callOf(c inspector.Cursor) *ast.CallExpr {
	if call, ok := c.Parent().Node().(*ast.CallExpr); ok && call.Fun == c.Node() {
		return call
	}
	return nil
}

// object returns what e names, if it is just a name.
func (p *program) object(e ast.Expr) types.Object {
	name, _ := e.(*ast.Ident)
	return p.Uses[name]
}

func (p *program) giveUp(s site, why string) {
	s.problem = why
	p.sites = append(p.sites, s)
}

// follow records the calls that the *native.Func at c ends up in.
func (p *program) follow(s site, c inspector.Cursor, given arguments) {
	value := c.Node().(ast.Expr)
	switch parent := c.Parent().Node().(type) {
	case *ast.ValueSpec:
		p.followVariable(s, p.Defs[parent.Names[slices.Index(parent.Values, value)]], given)
		return
	case *ast.AssignStmt:
		i := slices.Index(parent.Rhs, value)
		if i < 0 {
			return // the variable gets another value, which is followed from its own origin
		}
		if name, ok := parent.Lhs[i].(*ast.Ident); ok {
			p.followVariable(s, p.ObjectOf(name), given)
			return
		}
	case *ast.CallExpr:
		if params, _, inside := p.enter(parent, given); inside != nil {
			p.followVariable(s, params.At(min(slices.Index(parent.Args, value), params.Len()-1)), inside)
			return
		}
	case *ast.SelectorExpr:
		call := callOf(c.Parent())
		known := false
		switch {
		case call == nil:
		case parent.Sel.Name == "lookUp": // which does not call it
			return
		case parent.Sel.Name == "Call" || parent.Sel.Name == "Try":
			s.args = p.kinds(call.Args, call.Ellipsis.IsValid(), given)
			known = true
		case parent.Sel.Name == "Begin":
			s.args, known = p.afterBegin(c.Parent().Parent().Parent(), given)
		}
		if known {
			p.sites = append(p.sites, s)
			return
		}
	}
	p.giveUp(s, "cannot follow it past "+p.files.Position(value.Pos()).String())
}

func (p *program) followVariable(s site, variable types.Object, given arguments) {
	if len(p.uses[variable]) == 0 || variable == nil {
		p.giveUp(s, "it is never called")
		return
	}
	for _, use := range p.uses[variable] {
		if given == nil {
			s.where = p.files.Position(use.Node().Pos())
		}
		p.follow(s, use, given)
	}
}

// enter returns the parameters and body of the function that is called, and what the parameters hold.
// inside is nil for a function that is not known, or that is already on the way.
func (p *program) enter(call *ast.CallExpr, given arguments) (params *types.Tuple, body *ast.BlockStmt, inside arguments) {
	var signature *types.Signature
	if f := typeutil.StaticCallee(&p.Info, call); f != nil && p.bodies[f] != nil {
		signature, body = f.Signature(), p.bodies[f]
	} else if literal := given[p.object(call.Fun)].literal; literal != nil {
		signature, body = p.TypeOf(literal).(*types.Signature), literal.Body
	} else {
		return nil, nil, nil
	}
	params, inside = signature.Params(), arguments{}
	maps.Copy(inside, given)
	for i := range params.Len() {
		param := params.At(i)
		_, again := given[param]
		variadic := signature.Variadic() && i == params.Len()-1
		switch {
		case again || i >= len(call.Args) && !variadic:
			return nil, nil, nil
		case p.assigned[param]: // only its type is known
		case variadic:
			inside[param] = argument{kinds: p.kinds(call.Args[i:], call.Ellipsis.IsValid(), given), variadic: true}
		default:
			literal, _ := call.Args[i].(*ast.FuncLit)
			inside[param] = argument{kinds: []string{p.kind(call.Args[i], given)}, literal: literal}
		}
	}
	return params, body, inside
}

// afterBegin returns the arguments that are added between the statement `c := f.Begin()` and c.Run().
func (p *program) afterBegin(statement inspector.Cursor, given arguments) (kinds []string, known bool) {
	begin, isAssignment := statement.Node().(*ast.AssignStmt)
	block, inBlock := statement.Parent().Node().(*ast.BlockStmt)
	if !isAssignment || !inBlock || begin.Tok != token.DEFINE {
		return nil, false
	}
	builder := p.Defs[begin.Lhs[0].(*ast.Ident)]
	rest := block.List[slices.Index(block.List, ast.Stmt(begin))+1:]
	run := slices.IndexFunc(rest, func(s ast.Stmt) bool {
		method, _ := p.firstUse(builder, s).(*ast.SelectorExpr)
		return method != nil && (method.Sel.Name == "Run" || method.Sel.Name == "try")
	})
	if run < 0 {
		return nil, false
	}
	return p.added(builder, rest[:run], given)
}

// firstUse returns the node around the first use of a variable in a statement, or nil.
func (p *program) firstUse(variable types.Object, s ast.Stmt) ast.Node {
	for _, use := range p.uses[variable] {
		if s.Pos() <= use.Node().Pos() && use.Node().Pos() < s.End() {
			return use.Parent().Node()
		}
	}
	return nil
}

// added returns the arguments that statements add to a *native.Call.
func (p *program) added(builder types.Object, statements []ast.Stmt, given arguments) (kinds []string, known bool) {
	for _, s := range statements {
		if p.firstUse(builder, s) == nil {
			continue
		}
		var more []string
		known := false
		switch s := s.(type) {
		case *ast.DeferStmt:
			known = true
		case *ast.RangeStmt:
			more, known = p.addedInLoop(builder, s, given)
		case *ast.ExprStmt:
			if call, ok := s.X.(*ast.CallExpr); ok {
				more, known = p.addedByCall(builder, call, given)
			}
		}
		if !known {
			return nil, false
		}
		kinds = append(kinds, more...)
	}
	return kinds, true
}

func (p *program) addedByCall(builder types.Object, call *ast.CallExpr, given arguments) (kinds []string, known bool) {
	if method, ok := call.Fun.(*ast.SelectorExpr); ok && p.object(method.X) == builder {
		adders := []string{"Bool", "Int", "Float", "String", "Ints", "Tensor", "Tensors", "Value"}
		return p.kinds(call.Args, false, given), slices.Contains(adders, method.Sel.Name)
	}
	i := slices.IndexFunc(call.Args, func(arg ast.Expr) bool { return p.object(arg) == builder })
	params, body, inside := p.enter(call, given)
	if i < 0 || inside == nil {
		return nil, false
	}
	return p.added(params.At(i), body.List, inside)
}

// addedInLoop unrolls a loop that adds one argument for each element of a slice.
func (p *program) addedInLoop(builder types.Object, loop *ast.RangeStmt, given arguments) (kinds []string, known bool) {
	element, _ := loop.Value.(*ast.Ident)
	if element == nil {
		return nil, false
	}
	for _, kind := range p.spread(loop.X, given) {
		kind, repeats := strings.CutPrefix(kind, "...")
		inside := arguments{p.Defs[element]: {kinds: []string{kind}}}
		maps.Copy(inside, given)
		one, known := p.added(builder, loop.Body.List, inside)
		if !known || len(one) != 1 {
			return nil, false
		}
		if repeats {
			one[0] = "..." + one[0]
		}
		kinds = append(kinds, one[0])
	}
	return kinds, true
}

// kinds describes a list of arguments, whose last is a slice of further ones if spreads is set.
func (p *program) kinds(args []ast.Expr, spreads bool, given arguments) (kinds []string) {
	for i, arg := range args {
		if spreads && i == len(args)-1 {
			return append(kinds, p.spread(arg, given)...)
		}
		kinds = append(kinds, p.kind(arg, given))
	}
	return kinds
}

// spread describes the elements of a slice. If their number is unknown, that is like "...float".
func (p *program) spread(slice ast.Expr, given arguments) []string {
	if literal, ok := slice.(*ast.CompositeLit); ok {
		return p.kinds(literal.Elts, false, given)
	}
	if call, ok := slice.(*ast.CallExpr); ok && p.object(call.Fun) == types.Universe.Lookup("append") {
		return slices.Concat(p.spread(call.Args[0], given), p.kinds(call.Args[1:], call.Ellipsis.IsValid(), given))
	}
	if call, ok := slice.(*ast.CallExpr); ok && types.ExprString(call.Fun) == "slices.Clone" {
		return p.spread(call.Args[0], given)
	}
	if passed, ok := given[p.object(slice)]; ok && passed.variadic {
		return passed.kinds
	}
	return []string{"..." + strings.TrimPrefix(kindOf(p.TypeOf(slice)), "[]")}
}

func (p *program) kind(e ast.Expr, given arguments) string {
	if passed, ok := given[p.object(e)]; ok && types.IsInterface(p.TypeOf(e)) {
		return passed.kinds[0]
	}
	return kindOf(p.TypeOf(e))
}

// kindOf says what native.Call.Value makes of a type.
func kindOf(t types.Type) string {
	t = types.Unalias(t)
	special := map[string]string{
		"untyped nil": "nil", "[]byte": "bytes", "native.Callback": "callback",
		"*native.Object": "object", "*torch.Generator": "object", "*native.Tensor": "tensor", "*torch.Tensor": "tensor",
		"native.DType": "dtype", "native.Device": "device",
		"torch.DType": "dtype", "torch.Device": "device", "torch.Layout": "layout", "torch.MemoryFormat": "memory_format",
	}
	name := types.TypeString(t, (*types.Package).Name)
	if kind, ok := special[name]; ok {
		return kind
	}
	switch t := t.Underlying().(type) {
	case *types.Interface:
		return "any"
	case *types.Slice:
		return "[]" + kindOf(t.Elem())
	case *types.Pointer:
		return "?" + kindOf(t.Elem())
	case *types.Basic:
		for info, kind := range map[types.BasicInfo]string{types.IsBoolean: "bool", types.IsInteger: "int", types.IsFloat: "float", types.IsString: "string"} {
			if t.Info()&info != 0 {
				return kind
			}
		}
	}
	return name
}
