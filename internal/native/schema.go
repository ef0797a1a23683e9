package native

import (
	"cmp"
	"slices"
)

// Schema is the signature of one overload of an operator.
type Schema struct {
	Name    string // such as "aten::add.Tensor"
	Text    string
	Params  []Param
	Results []Param
}

// Param is a parameter or a result of an operator.
type Param struct {
	Name       string
	Type       string // such as "Tensor?" or "int[]"
	HasDefault bool
	Written    bool // in place
	Out        bool
}

var (
	listSchemas = NewFunc("operators.schemas")
	findSchema  = NewFunc("operators.schema")
)

// Schemas returns every operator of the loaded libtorch, sorted by name.
func Schemas() ([]Schema, error) {
	c := listSchemas.Begin()
	defer c.End()
	if err := c.try(); err != nil {
		return nil, err
	}
	var schemas []Schema
	for len(c.results) > 0 {
		schemas = append(schemas, c.nextSchema())
	}
	slices.SortFunc(schemas, func(a, b Schema) int { return cmp.Compare(a.Name, b.Name) })
	return schemas, nil
}

// SchemaOf returns nil if the loaded libtorch has no such operator.
func SchemaOf(name string) *Schema {
	c := findSchema.Begin()
	c.String(name)
	c.Run()
	defer c.End()
	if len(c.results) == 0 {
		return nil
	}
	return new(c.nextSchema())
}

func (c *Call) nextSchema() Schema {
	return Schema{c.NextString(), c.NextString(), c.nextParams(), c.nextParams()}
}

func (c *Call) nextParams() []Param {
	list := make([]Param, c.NextInt())
	for i := range list {
		list[i] = Param{c.NextString(), c.NextString(), c.NextBool(), c.NextBool(), c.NextBool()}
	}
	return list
}
