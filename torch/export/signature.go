package export

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/sym"
	"github.com/gallop-ml/gallop/torch"
)

// Value describes an input or an output.
type Value struct {
	Name  string
	DType torch.DType // 0 for an output that is None
	Shape []string    // each a number, or a formula such as "s0" or "2*s0" for a size that varies
}

// String returns a description such as "x float32[s0, 3]".
func (v Value) String() string {
	if v.DType == 0 {
		return printable(v.Name) + " None"
	}
	return fmt.Sprintf("%s %v[%s]", printable(v.Name), v.DType, strings.Join(v.Shape, ", "))
}

// signature is what a graph takes and gives.
type signature struct {
	inputs, outputs []port
	fixed           []argument // the inputs that were not tensors, and so are part of the graph
	ranges          map[string]pt2.Range
	guards          []*sym.Formula // conditions on the inputs' sizes that the trace relied on
	unchecked       []string       // those that cannot be evaluated
}

type port struct {
	Value
	number bool // Python's int, which travels as a tensor with no dimensions
	sizes  []size
}

type size struct {
	fixed   int
	varies  bool
	formula *sym.Formula // nil if it cannot be read
}

func newPort(name string, argument any, g *pt2.Graph) port {
	p := port{Value: Value{Name: name}}
	ref, _ := argument.(pt2.Ref)
	if !ref.Tensor {
		p.number, p.DType = true, numberType(argument, g)
		p.sizes = []size{newSize(g.Ints[ref.Name])}
		return p
	}
	p.DType = g.Tensors[ref.Name].DType.Torch()
	for _, s := range g.Tensors[ref.Name].Sizes {
		p.sizes = append(p.sizes, newSize(s))
		p.Shape = append(p.Shape, p.sizes[len(p.sizes)-1].String())
	}
	return p
}

func numberType(argument any, g *pt2.Graph) torch.DType {
	switch a := argument.(type) {
	case int:
		return torch.Int64
	case bool:
		return torch.Bool
	case float64:
		return torch.Float64
	case pt2.Ref:
		if _, whole := g.Ints[a.Name]; whole {
			return torch.Int64
		}
		if _, truth := g.Bools[a.Name]; truth {
			return torch.Bool
		}
		return torch.Float64
	}
	return 0
}

func newSize(s pt2.Size) size {
	if s.Expression.Text == "" {
		return size{fixed: s.Int}
	}
	formula, _ := sym.Parse(s.Expression.Text)
	return size{varies: true, formula: formula}
}

func (s size) String() string {
	switch {
	case !s.varies:
		return strconv.Itoa(s.fixed)
	case s.formula == nil:
		return "?"
	}
	return printable(s.formula.String())
}

// variable is what guards call one of a port's sizes.
func (p port) variable(dim int) string {
	if p.number {
		return p.Name
	}
	return p.Name + "[" + strconv.Itoa(dim) + "]"
}

// Guards reach inputs that Python took as *args or **kwargs through those.
var starArguments = regexp.MustCompile(`L\['args'\]\[(\d+)\]`)

func (s *signature) constrain(a *pt2.Archive) {
	s.ranges = a.Ranges
	known := map[string]bool{}
	for _, p := range s.inputs {
		for dim := range p.sizes {
			known[p.variable(dim)] = true
		}
	}
	for _, text := range a.Guards {
		// Operators take any layout, whatever the trace saw.
		if strings.Contains(text, ".stride()") || strings.Contains(text, ".storage_offset()") {
			continue
		}
		guard, err := sym.Parse(starArguments.ReplaceAllString(strings.ReplaceAll(text, "L['kwargs']", "L"), "L['args_$1']"))
		if err == nil && !slices.ContainsFunc(guard.Variables(), func(name string) bool { return !known[name] }) {
			s.guards = append(s.guards, guard)
		} else {
			s.unchecked = append(s.unchecked, printable(text))
		}
	}
}

func (s *signature) String() string {
	var inputs []string
	for _, p := range s.inputs {
		inputs = append(inputs, p.String())
	}
	return "(" + strings.Join(inputs, ", ") + ")"
}

func names(ports []port) (list []string) {
	for _, p := range ports {
		list = append(list, p.Name)
	}
	return list
}

// arrange puts named inputs in order.
func (s *signature) arrange(named map[string]*torch.Tensor) (inputs []*torch.Tensor, err error) {
	wanted := names(s.inputs)
	for _, name := range slices.Sorted(maps.Keys(named)) {
		if i := slices.IndexFunc(s.fixed, func(a argument) bool { return a.name == name }); i >= 0 {
			return nil, fmt.Errorf("%q was fixed at %.100v when the model was exported", name, describeFixed(s.fixed[i].operand))
		}
		if !slices.Contains(wanted, name) {
			return nil, fmt.Errorf("there is no input %q", name)
		}
	}
	for _, name := range wanted {
		inputs = append(inputs, named[name])
	}
	return inputs, nil
}

func describeFixed(value any) string {
	if value == nil {
		return "None"
	}
	return printable(fmt.Sprint(value))
}

// check returns the inputs as the graph takes them.
func (s *signature) check(inputs []*torch.Tensor) (operands []any, err error) {
	if len(inputs) != len(s.inputs) {
		return nil, fmt.Errorf("got %d inputs", len(inputs))
	}
	shapes := make([][]int, len(inputs))
	for i, p := range s.inputs {
		t := inputs[i]
		if t == nil {
			return nil, fmt.Errorf("%q is missing", p.Name)
		}
		shapes[i] = t.Shape()
		if !interchangeable(t.DType(), p.DType) || len(shapes[i]) != len(p.Shape) {
			return nil, fmt.Errorf("%q is %v%v", p.Name, t.DType(), shapes[i])
		}
		if p.number {
			n := torch.Call("item", t)[0]
			operands = append(operands, n)
			whole, _ := n.(int)
			shapes[i] = []int{whole}
		} else {
			operands = append(operands, t)
		}
	}
	if err := s.checkSizes(shapes); err != nil {
		return nil, err
	}
	return operands, s.checkGuards(shapes)
}

// interchangeable allows what a layer under autocast may have made of an input.
func interchangeable(a, b torch.DType) bool {
	mixed := []torch.DType{torch.Float32, torch.BFloat16, torch.Float16}
	return a == b || slices.Contains(mixed, a) && slices.Contains(mixed, b)
}

func (s *signature) checkSizes(shapes [][]int) error {
	symbols := map[string]any{}
	// A bare symbol gets its value first, for the formulas that use it.
	for _, bare := range []bool{true, false} {
		for i, p := range s.inputs {
			for dim, want := range p.sizes {
				if bare != (want.formula != nil && want.formula.Variable() != "") {
					continue
				}
				if err := s.checkSize(want, shapes[i][dim], symbols); err != nil {
					return fmt.Errorf("%s is %d, but %w", describeSize(p, dim), shapes[i][dim], err)
				}
			}
		}
	}
	return nil
}

func describeSize(p port, dim int) string {
	if p.number {
		return strconv.Quote(p.Name)
	}
	return fmt.Sprintf("size %d of %q", dim, p.Name)
}

func (s *signature) checkSize(want size, got int, symbols map[string]any) error {
	if !want.varies && got != want.fixed {
		return fmt.Errorf("the model was exported for %d alone: name that size in dynamic_shapes", want.fixed)
	}
	if want.formula == nil {
		return nil
	}
	value, err := want.formula.Evaluate(symbols)
	if errors.Is(err, sym.ErrUnbound) {
		return s.solve(want.formula, got, symbols)
	}
	if err == nil && value != got {
		return fmt.Errorf("it must be %v, which the other sizes make %v", want, value)
	}
	return err
}

// solve finds the symbol in a size. PyTorch allows only a*s + b there.
func (s *signature) solve(f *sym.Formula, got int, symbols map[string]any) error {
	name := f.Variables()[0]
	at := func(n int) int {
		value, _ := f.Evaluate(map[string]any{name: n})
		whole, _ := value.(int)
		return whole
	}
	slope := at(1) - at(0)
	if slope == 0 {
		return nil
	}
	n, bounds := (got-at(0))/slope, s.ranges[name]
	switch {
	case at(n) != got:
		return fmt.Errorf("it must be %v for a whole number %s", f, name)
	// A trace takes every size for 2 or more, and yet its graph serves for 1, as it does in PyTorch.
	case bounds.Min != nil && *bounds.Min > 2 && n < *bounds.Min:
		return fmt.Errorf("it must be at least %d", at(*bounds.Min))
	case bounds.Max != nil && n > *bounds.Max:
		return fmt.Errorf("it must be at most %d", at(*bounds.Max))
	}
	symbols[name] = n
	return nil
}

func (s *signature) checkGuards(shapes [][]int) error {
	if len(s.guards) == 0 {
		return nil
	}
	sizes, asTraced := map[string]any{}, map[string]any{}
	for i, p := range s.inputs {
		for dim, got := range shapes[i] {
			sizes[p.variable(dim)], asTraced[p.variable(dim)] = got, got
			if got == 1 && p.sizes[dim].varies && !p.number {
				asTraced[p.variable(dim)] = 2
			}
		}
	}
	holds := func(guard *sym.Formula, sizes map[string]any) bool {
		value, err := guard.Evaluate(sizes)
		return err == nil && sym.Truth(value)
	}
	for _, guard := range s.guards {
		// An inequality that only a size of 1 breaks comes from that assumption, and not from the model.
		if holds(guard, sizes) || !strings.Contains(guard.String(), "==") && holds(guard, asTraced) {
			continue
		}
		return fmt.Errorf("the sizes are %v, but the model was exported only for those where %s (x[i] is size i of x)", shapes, printable(guard.String()))
	}
	return nil
}
