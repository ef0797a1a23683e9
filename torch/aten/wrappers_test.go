package aten_test

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

// wrapper is a generated function, and the operator that it should call.
type wrapper struct {
	operator string
	function any
}

func schemasByName(t *testing.T) map[string]native.Schema {
	t.Helper()
	schemas, err := native.Schemas()
	require.NoError(t, err)
	byName := map[string]native.Schema{}
	for _, schema := range schemas {
		byName[schema.Name] = schema
	}
	return byName
}

var errObserved = errors.New("observed")

// observe calls a wrapper, and returns what it would have sent to libtorch.
func (w wrapper) observe(t *testing.T, args []reflect.Value) (seen native.Observed) {
	t.Helper()
	defer native.Observe(func(call native.Observed) error { seen = call; return errObserved })()
	require.ErrorIs(t, torch.Try(func() { w.call(args) }), errObserved)
	return seen
}

func (w wrapper) call(args []reflect.Value) []reflect.Value {
	return reflect.ValueOf(w.function).CallSlice(args)
}

func (w wrapper) zeroArgs() (args []reflect.Value) {
	for in := range reflect.TypeOf(w.function).Ins() {
		args = append(args, reflect.Zero(in))
	}
	return args
}

// positional returns the parameters that the wrapper takes by position.
func (w wrapper) positional(t *testing.T, schema native.Schema) (params []native.Param) {
	t.Helper()
	for _, name := range w.observe(t, w.zeroArgs()).Params {
		i := slices.IndexFunc(schema.Params, func(p native.Param) bool { return p.Name == name })
		require.GreaterOrEqual(t, i, 0, "%s has no parameter %s", schema.Text, name)
		params = append(params, schema.Params[i])
	}
	return params
}

// sample returns a Go value for a schema's type that differs with n, and how it must reach the shim.
func sample(schemaType string, n int) (value, sent any) {
	schemaType = strings.ReplaceAll(strings.ReplaceAll(schemaType, "?", ""), "Sym", "")
	if element, ok := strings.CutSuffix(schemaType, "[]"); ok {
		a, sentA := sample(element, n+100)
		b, sentB := sample(element, n+201)
		list := reflect.Zero(reflect.SliceOf(goType(element)))
		return reflect.Append(list, reflect.ValueOf(a), reflect.ValueOf(b)).Interface(), native.Values{sentA, sentB}
	}
	switch schemaType {
	case "Tensor", "Storage":
		x := torch.Empty(nil)
		return x, (*native.Tensor)(x)
	case "int", "Int", "QScheme":
		return -n, -n
	case "float", "Scalar":
		return float64(n) + 0.1, float64(n) + 0.1
	case "bool", "Bool":
		return n%2 == 0, n%2 == 0
	case "str":
		return fmt.Sprint("argument ", n), fmt.Sprint("argument ", n)
	case "ScalarType":
		return torch.DType(n), native.DType(n)
	case "Device":
		return torch.Device(n), native.Device(n)
	case "Layout":
		return torch.Layout(n), native.Layout(n)
	case "MemoryFormat":
		return torch.MemoryFormat(n), native.MemoryFormat(n)
	}
	panic("no sample of " + schemaType)
}

func goType(schemaType string) reflect.Type {
	if strings.TrimSuffix(schemaType, "?") == "Scalar" {
		return reflect.TypeFor[torch.Scalar]()
	}
	value, _ := sample(schemaType, 1)
	return reflect.TypeOf(value)
}

func TestEveryWrapperSendsWhatItsSchemaAsks(t *testing.T) {
	schemas := schemasByName(t)
	for _, w := range wrappers {
		schema, ok := schemas[w.operator]
		if !ok && !oracle.IsPinned(t) {
			assert.ErrorContains(t, torch.Try(func() { w.call(w.zeroArgs()) }), "no such operator", w.operator)
			continue
		}
		require.True(t, ok, w.operator)
		params, signature := w.positional(t, schema), reflect.TypeOf(w.function)
		for _, p := range schema.Params {
			assert.True(t, p.HasDefault || strings.HasSuffix(p.Type, "?") || slices.Contains(params, p), "%s lacks %s", w.operator, p.Name)
		}
		assert.True(t, slices.IsSortedFunc(params, func(a, b native.Param) int {
			return slices.Index(schema.Params, a) - slices.Index(schema.Params, b)
		}), "%s changes the order of its parameters", w.operator)

		var args []reflect.Value
		var want native.Values
		for i, p := range params {
			require.Equal(t, goType(p.Type), signature.In(i), "%s: %s", w.operator, p.Name)
			value, sent := sample(p.Type, i+1)
			args = append(args, reflect.ValueOf(value))
			want = append(want, sent)
		}
		if len(args) < signature.NumIn() {
			args = append(args, reflect.ValueOf([]torch.Option{torch.Arg("name", 7), nil, torch.Float64}))
			want = append(want, native.Option{Name: "name", Value: 7}, native.DType(torch.Float64))
		}
		seen := w.observe(t, args)
		assert.Equal(t, w.operator, seen.Name)
		assert.Equal(t, want, seen.Args, w.operator)

		for i, none := range w.observe(t, w.zeroArgs()).Args {
			if kind := signature.In(i).Kind(); kind == reflect.Slice || kind == reflect.Pointer || kind == reflect.Interface {
				optional := kind != reflect.Slice || strings.HasSuffix(params[i].Type, "?")
				assert.Equal(t, optional, none == nil, "%s: nil for %s", w.operator, params[i].Name)
			}
		}

		require.Len(t, schema.Results, signature.NumOut(), w.operator)
		for i, result := range schema.Results {
			assert.Equal(t, goType(result.Type), signature.Out(i), w.operator)
		}
	}
}

func TestEveryPublicOperatorIsWrapped(t *testing.T) {
	missing := schemasByName(t)
	for _, w := range wrappers {
		delete(missing, w.operator)
	}
	var names []string
	for name, schema := range missing {
		out := strings.HasSuffix(name, ".out") || slices.ContainsFunc(schema.Params, func(p native.Param) bool { return p.Out })
		if name, ok := strings.CutPrefix(name, "aten::"); ok && name[0] != '_' && !strings.Contains(name, "backward") && !out {
			names = append(names, name)
		}
	}
	if !oracle.IsPinned(t) { // what another version adds can be called by name
		for _, name := range names {
			assert.NotContains(t, fmt.Sprint(torch.Try(func() { torch.Call(name) })), "no such operator", name)
		}
		return
	}
	// These take streams or TorchScript's classes and dicts.
	assert.ElementsMatch(t, []string{
		"get_gradients", "record_stream", "quantized_gru.data", "quantized_gru.input", "quantized_lstm.data", "quantized_lstm.input",
	}, names)
}
