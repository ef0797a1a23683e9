package weights

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// The allow-list, with the [companions]. Each name only tells the reader what kind of data follows.
var (
	storageClasses = map[string]torch.DType{
		"DoubleStorage": torch.Float64, "FloatStorage": torch.Float32, "HalfStorage": torch.Float16,
		"BFloat16Storage": torch.BFloat16, "LongStorage": torch.Int64, "IntStorage": torch.Int32,
		"ShortStorage": torch.Int16, "CharStorage": torch.Int8, "ByteStorage": torch.Uint8, "BoolStorage": torch.Bool,
		"ComplexDoubleStorage": torch.Complex128, "ComplexFloatStorage": torch.Complex64,
	}
	untypedStorage = pickle.Global{Module: "torch.storage", Name: "UntypedStorage"}

	otherGlobals = []string{
		"builtins.bytearray", "builtins.bytes", "builtins.complex", "builtins.frozenset", "builtins.set",
		"_codecs.encode", "collections.Counter", "collections.OrderedDict",
		"numpy.dtype", "numpy.ndarray", "numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar",
		"torch.Size", "torch.Tensor", "torch.device", "torch.storage.UntypedStorage", "torch.torch_version.TorchVersion",
		"torch._tensor._rebuild_from_type_v2", "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state",
		"torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3",
	}
)

// maxGlobal is longer than any allowed name. A longer one is cut, so that it costs no more time.
const maxGlobal = 200

// nameOf returns a global's name in today's Python and NumPy.
func nameOf(g pickle.Global) string {
	switch g.Module {
	case "__builtin__":
		g.Module = "builtins"
	case "pathlib._local": // Python 3.13's
		g.Module = "pathlib"
	case "numpy.core.multiarray":
		g.Module = "numpy._core.multiarray"
	}
	return g.Module[:min(len(g.Module), maxGlobal)] + "." + g.Name[:min(len(g.Name), maxGlobal)]
}

func dtypeNamed(g pickle.Global) (torch.DType, bool) {
	if g.Module != "torch" || len(g.Name) > maxGlobal {
		return 0, false
	}
	dtype, err := torch.ParseDType(g.Name)
	return dtype, err == nil && !quantized(dtype)
}

func quantized(dtype torch.DType) bool {
	return dtype == torch.QInt8 || dtype == torch.QUint8 || dtype == torch.QInt32
}

func allowed(g pickle.Global) bool {
	name := nameOf(g)
	if slices.Contains(otherGlobals, name) || companions[name] != 0 || g.Module == "torch" && storageClasses[g.Name] != 0 {
		return true
	}
	_, ok := dtypeNamed(g)
	return ok
}

// checkGlobals refuses a pickle that names anything outside the allow-list, and says what it is.
func checkGlobals(p pickle.Pickle) error {
	at := slices.IndexFunc(p.Globals, func(g pickle.Global) bool { return !allowed(g) })
	if at < 0 {
		return nil
	}
	seen := map[*pickle.Dict]bool{}
	for _, object := range p.Objects {
		if state, ok := object.State.(*pickle.Dict); ok && !seen[state] {
			seen[state] = true
			if slices.Contains(state.Items, any("_modules")) {
				return tensorfile.Unsupported("it holds a pickled whole model (%q), which needs Python's code: %s", nameOf(object.Func), resaveAdvice)
			}
		}
	}
	switch name := nameOf(p.Globals[at]); name {
	case "torch._utils._rebuild_sparse_tensor":
		return tensorfile.Unsupported("it holds a sparse tensor: in Python, save its to_dense()")
	case "torch._utils._rebuild_qtensor":
		return tensorfile.Unsupported("it holds a quantized tensor: in Python, save its dequantize()")
	case "torch._utils._rebuild_meta_tensor_no_storage":
		return tensorfile.Unsupported("it holds a tensor of the meta device, which has no elements")
	default:
		return tensorfile.Unsupported("its pickle needs Python's %q, which is not on the allow-list: in Python, save only tensors, numbers, strings, lists and dicts", name)
	}
}
