package export

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
)

// catalog decides which operators a graph may call.
type catalog struct {
	namespaces []string // allowed besides aten
	noRuntime  error
	schemas    map[string]*native.Schema // so far
}

func newCatalog(namespaces []string) catalog {
	return catalog{namespaces, native.Load(), map[string]*native.Schema{}}
}

// schema returns nil for an operator that libtorch lacks. Without a runtime to ask, it knows only the name.
func (c catalog) schema(name string) *native.Schema {
	if c.noRuntime != nil {
		return &native.Schema{Name: name}
	}
	if c.schemas[name] == nil {
		c.schemas[name] = native.SchemaOf(name)
	}
	return c.schemas[name]
}

// To reach a file or a host, an operator of ATen must be told its name. So the only text that a graph may pass
// is to these parameters, each of which picks among a few modes, or is a formula or an error's message.
// Collectives are in other namespaces.
var harmlessText = []string{
	"activation", "algorithm", "api_name", "approximate", "assert_msg", "driver", "equation", "indexing", "interpolation",
	"mode", "norm", "ord", "p", "pad_mode", "padding", "padding_side", "reduce", "rounding_mode", "side", "UPLO",
}

// operatorName turns torch.ops.aten.add.Tensor into aten::add.Tensor.
func operatorName(target string) (name string, ok bool) {
	name, ok = strings.CutPrefix(target, "torch.ops.")
	if !ok {
		return target, false
	}
	return strings.Replace(strings.TrimSuffix(name, ".default"), ".", "::", 1), true
}

// find returns an operator's schema, or else what is wrong and what to do.
func (c catalog) find(name string) (schema *native.Schema, problem string) {
	namespace, _, _ := strings.Cut(name, "::")
	schema = c.schema(name)
	switch {
	case namespace == "higher_order":
		return nil, "of PyTorch's control flow only cond is supported: use a Python loop of fixed length, or ordinary operators"
	case strings.Contains(namespace, "c10d"):
		return nil, "it talks to other ranks: export the model from one process, without DDP, FSDP or SyncBatchNorm"
	case namespace != "aten" && !slices.Contains(c.namespaces, namespace):
		return nil, fmt.Sprintf("it is not one of libtorch's. If it is defined in Python, export the model with an implementation in plain operators. "+
			"If in C++, use torch.LoadLibrary and export.AllowOperators(%q)", namespace)
	case schema == nil && namespace == "aten":
		return nil, "this libtorch lacks it: set up the PyTorch version that exported the model, or export with this one"
	case schema == nil:
		return nil, "no loaded library defines it: call torch.LoadLibrary first"
	}
	for _, p := range schema.Params {
		if namespace == "aten" && strings.HasPrefix(p.Type, "str") && !slices.Contains(harmlessText, p.Name) {
			return nil, fmt.Sprintf("its argument %q could reach outside the program, so it is not allowed: take it out of the model", p.Name)
		}
	}
	return schema, ""
}

// returnsView reports whether an operator's result may share the memory of its first argument.
func returnsView(schema *native.Schema) bool {
	_, results, _ := strings.Cut(schema.Text, ") -> ")
	return strings.Contains(results, "Tensor(")
}

var operators sync.Map // name to *native.Func, since each is looked up once and never freed

func operator(name string) *native.Func {
	op, known := operators.Load(name)
	if !known {
		op, _ = operators.LoadOrStore(name, native.NewOp(name))
	}
	return op.(*native.Func)
}
