package table

import (
	"reflect"
	"strings"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/deprecated"
	"github.com/parquet-go/parquet-go/format"
)

// schema is the part of a Parquet file's schema that a row's type needs.
type schema struct {
	root   *node
	leaves []leaf
}

type leaf struct {
	column   int // in the file
	path     string
	write    valueWriter
	physical format.Type
}

type nodeKind int

const (
	leafNode nodeKind = iota
	objectNode
	listNode // its child is the item
	mapNode  // its children are the key and the value
)

// node is one value of a row, without the groups that Parquet wraps lists in.
type node struct {
	kind     nodeKind
	name     string
	children []*node
	from, to int // its leaves

	present int // the definition level from which it is not null; a list has items from the next one
	repeat  int // the repetition level at which a list or map goes on
}

// projector builds a schema. A nil shape stands for all that is in a column.
type projector struct {
	schema
	elements map[*parquet.Column]*format.SchemaElement
}

func project(footer *parquet.File, row *shape) (*schema, error) {
	p := projector{elements: map[*parquet.Column]*format.SchemaElement{}}
	elements := footer.Metadata().Schema
	var pair func(*parquet.Column)
	pair = func(column *parquet.Column) { // both are in depth-first order
		p.elements[column] = &elements[len(p.elements)]
		for _, child := range column.Columns() {
			pair(child)
		}
	}
	pair(footer.Root())
	root, err := p.object(footer.Root(), specific(row))
	return &schema{root, p.leaves}, err
}

// specific returns nil for a shape that takes anything.
func specific(s *shape) *shape {
	if s == nil || s.direct().takesAnything() {
		return nil
	}
	return s.direct()
}

func elementOf(s *shape) *shape {
	if s == nil {
		return nil
	}
	return specific(s.element)
}

// field projects a column as its parent sees it: a repeated one is a list.
func (p *projector) field(column *parquet.Column, s *shape) (*node, error) {
	if column.Repeated() {
		return p.list(column, func() (*node, error) { return p.value(column, elementOf(s)) })
	}
	return p.value(column, s)
}

// value projects one occurrence of a column.
func (p *projector) value(column *parquet.Column, s *shape) (*node, error) {
	if column.Leaf() {
		path := strings.Clone(strings.Join(column.Path(), ".")) // a name may be a slice of the whole footer
		p.leaves = append(p.leaves, leaf{column.Index(), path, writerOf(column.Type(), s), p.elements[column].Type.V})
		return &node{kind: leafNode, from: len(p.leaves) - 1, to: len(p.leaves), present: column.MaxDefinitionLevel()}, nil
	}
	if len(column.Columns()) != 1 || !column.Columns()[0].Repeated() {
		return p.object(column, s)
	}
	repeated := column.Columns()[0]
	element := p.elements[column]
	_, isList := element.LogicalType.Value.(*format.ListType)
	_, isMap := element.LogicalType.Value.(*format.MapType)
	if converted := element.ConvertedType; converted.Valid {
		isList = isList || converted.V == deprecated.List
		isMap = isMap || converted.V == deprecated.Map || converted.V == deprecated.MapKeyValue
	}
	switch {
	case isMap && len(repeated.Columns()) == 2:
		return p.mapOf(repeated, s)
	case !isList:
		return p.object(column, s)
	// Older writers repeat the item itself, with no group around it.
	case len(repeated.Columns()) != 1 || repeated.Columns()[0].Repeated() || repeated.Name() == "array" || repeated.Name() == column.Name()+"_tuple":
		return p.field(repeated, s)
	}
	return p.list(repeated, func() (*node, error) { return p.value(repeated.Columns()[0], elementOf(s)) })
}

func (p *projector) list(repeated *parquet.Column, item func() (*node, error)) (*node, error) {
	child, err := item()
	if err != nil {
		return nil, within("[]", err)
	}
	return repeating(listNode, repeated, child), nil
}

func (p *projector) mapOf(repeated *parquet.Column, s *shape) (*node, error) {
	key, err := p.field(repeated.Columns()[0], anyShapes[reflect.TypeFor[string]()])
	if err != nil {
		return nil, err
	}
	value, err := p.field(repeated.Columns()[1], elementOf(s))
	if err != nil {
		return nil, within("[]", err)
	}
	return repeating(mapNode, repeated, key, value), nil
}

func repeating(kind nodeKind, repeated *parquet.Column, children ...*node) *node {
	return &node{
		kind: kind, children: children, from: children[0].from, to: children[len(children)-1].to,
		present: repeated.MaxDefinitionLevel() - 1, repeat: repeated.MaxRepetitionLevel(),
	}
}

func (p *projector) object(group *parquet.Column, s *shape) (*node, error) {
	wanted, err := wantedOf(group, s)
	if err != nil {
		return nil, err
	}
	n := &node{kind: objectNode, from: len(p.leaves), present: group.MaxDefinitionLevel()}
	for i, column := range group.Columns() {
		shape, ok := wanted[i]
		if !ok {
			continue
		}
		child, err := p.field(column, shape)
		if err != nil {
			return nil, inField(column.Name(), err)
		}
		child.name = strings.Clone(column.Name())
		n.children = append(n.children, child)
	}
	n.to = len(p.leaves)
	return n, nil
}

// wantedOf returns the shapes of the columns in a group that must be read, by their index.
func wantedOf(group *parquet.Column, s *shape) (map[int]*shape, error) {
	wanted := map[int]*shape{}
	var names []string
	for _, column := range group.Columns() {
		names = append(names, column.Name())
	}
	if s == nil || s.typ.Kind() != reflect.Struct {
		for i := range names {
			wanted[i] = elementOf(s)
		}
		return wanted, nil
	}
	for _, f := range s.fields {
		at, err := f.find(names)
		if err != nil {
			return nil, err
		}
		if _, twice := wanted[at]; twice {
			wanted[at] = nil
		} else if at >= 0 {
			wanted[at] = specific(f.shape)
		}
	}
	if len(wanted) == 0 {
		wanted[0] = nil // only a column can tell how many of the group there are, and which are null
	}
	return wanted, nil
}
