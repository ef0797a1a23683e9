package nn

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"github.com/gallop-ml/gallop/torch"
)

// Summary returns a model as a table to print: each module's name, type, number of parameters, own
// tensors and wrappers, indented by depth. Neighbours that are alike, such as a transformer's blocks,
// take one entry, with the count of one. A tied tensor counts where it first appears.
func Summary(model any) string {
	root := outline(survey(model))
	rows := root.rows("")
	width := len(humanize.Comma(int64(root.parameters)))
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, r := range rows {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%*s\t%s\n", r.name, r.kind, width, r.parameters, r.details) // a Builder cannot fail
	}
	_ = table.Flush()
	var lines []string
	for line := range strings.Lines(text.String()) {
		lines = append(lines, strings.TrimRight(line, " \n"))
	}
	return strings.Join(append(lines, CountParameters(model).String()), "\n")
}

// A branch is a module in the summary.
type branch struct {
	name, kind string
	parameters int // its parts' included
	details    []string
	parent     *branch
	parts      []*branch
}

func outline(inv *inventory) (root *branch) {
	branches := map[string]*branch{}
	for _, m := range inv.modules {
		if branches[m.name] != nil {
			continue // an embedded layer has its owner's path
		}
		b := &branch{name: "(model)", kind: typeName(m.module)}
		if m.name != "" {
			b.parent, b.name = ownerOf(m.name, branches)
			b.parent.parts = append(b.parent.parts, b)
		}
		branches[m.name] = b
	}
	firstNames := map[*torch.Tensor]string{}
	for _, e := range inv.tensors {
		owner, name := ownerOf(e.Name, branches)
		if first, tied := firstNames[e.Tensor]; tied {
			owner.details = append(owner.details, name+" = "+first)
			continue
		}
		firstNames[e.Tensor] = e.Name
		owner.details = append(owner.details, name+" "+e.describe())
		for b := owner; b != nil && e.role == parameterRole; b = b.parent {
			b.parameters += e.Tensor.Numel()
		}
	}
	for _, m := range inv.modules {
		if names := wrapperNames(m.module); names != "" && !slices.Contains(branches[m.name].details, names) {
			branches[m.name].details = append(branches[m.name].details, names)
		}
	}
	return branches[""]
}

// ownerOf returns the nearest module above a path, and the rest of the path.
func ownerOf(path string, branches map[string]*branch) (owner *branch, name string) {
	for end := strings.LastIndex(path, "."); end >= 0; end = strings.LastIndex(path[:end], ".") {
		if owner = branches[path[:end]]; owner != nil {
			return owner, path[end+1:]
		}
	}
	return branches[""], path
}

func (e entry) describe() string {
	words := []string{fmt.Sprint(e.Tensor.Shape())}
	if dtype := e.Tensor.DType(); dtype != torch.Float32 {
		words = append(words, dtype.String())
	}
	if e.role != parameterRole {
		words = append(words, "buffer")
	} else if !e.Tensor.RequiresGrad() {
		words = append(words, "frozen")
	}
	return strings.Join(words, " ")
}

func typeName(value any) string {
	if _, ok := value.(*hookedFunc); ok {
		return "Func"
	}
	if exported, ok := value.(interface{ PythonClass() string }); ok && exported.PythonClass() != "" {
		return exported.PythonClass()
	}
	name := reflect.Indirect(reflect.ValueOf(value)).Type().Name()
	if name == "" {
		return "struct"
	}
	return name
}

// wrapperNames lists a module's wrappers from the innermost, or returns "".
func wrapperNames(module any) string {
	h, ok := module.(hooked)
	if !ok || chainOf(h) == nil {
		return ""
	}
	var names []string
	for _, l := range slices.Backward(chainOf(h).links) {
		if named, ok := l.wrapper.(fmt.Stringer); ok {
			names = append(names, named.String())
		} else {
			names = append(names, typeName(l.wrapper))
		}
	}
	return "wrapped in " + strings.Join(names, " in ")
}

type row struct{ name, kind, parameters, details string }

func (b *branch) rows(indent string) []row {
	const detailsWidth = 60
	rows := []row{{name: indent + b.name, kind: b.kind}}
	if b.parameters > 0 {
		rows[0].parameters = humanize.Comma(int64(b.parameters))
	}
	for _, detail := range b.details {
		switch last := &rows[len(rows)-1]; {
		case last.details == "":
			last.details = detail
		case len(last.details)+len(detail) < detailsWidth:
			last.details += ", " + detail
		default:
			rows = append(rows, row{details: detail})
		}
	}
	for parts := b.parts; len(parts) > 0; {
		count := 1
		for count < len(parts) && parts[0].resembles(parts[count]) {
			count++
		}
		first := parts[0].rows(indent + "  ")
		if count > 1 {
			_, lastIndex := parts[count-1].index()
			first[0].name += "-" + lastIndex
			first[0].kind = fmt.Sprintf("%d × %s", count, first[0].kind)
		}
		rows = append(rows, first...)
		parts = parts[count:]
	}
	return rows
}

// index splits a name such as blocks.3 before its final digits.
func (b *branch) index() (prefix, digits string) {
	prefix = strings.TrimRight(b.name, "0123456789")
	return prefix, b.name[len(prefix):]
}

// resembles reports whether two elements of one list differ only in their index.
func (b *branch) resembles(other *branch) bool {
	prefix, _ := b.index()
	otherPrefix, _ := other.index()
	if prefix != otherPrefix || prefix != "" && !strings.HasSuffix(prefix, ".") {
		return false
	}
	renamed := *other
	renamed.name = b.name
	return slices.Equal(b.rows(""), renamed.rows(""))
}
