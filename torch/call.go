package torch

import (
	"fmt"
	"path/filepath"
	"strings"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
)

var (
	operators   sync.Map // name to *native.Func
	loadLibrary = native.NewFunc("operators.load_library")
)

// Call runs any operator of the loaded libtorch or of a library from [LoadLibrary], by its name and
// overload: "aten::add.Tensor", or just "add.Tensor". Arguments come in the schema's order, and may
// end in options. A number may stand for a tensor, as in Python's x * 2.
//
// Each result is nil or a *Tensor, bool, int, float64, complex128, string, [DType], [Device],
// [Layout] or [MemoryFormat], or a []any of these.
func Call(name string, args ...any) []any {
	if !strings.Contains(name, "::") {
		name = "aten::" + name
	}
	operator, ok := operators.Load(name)
	if !ok {
		operator, _ = operators.LoadOrStore(name, native.NewOp(name))
	}
	return decode(operator.(*native.Func).Call(args...)).([]any)
}

// LoadLibrary opens a shared library of custom operators, which must have been built against the
// runtime's libtorch. [Call] can then reach them.
func LoadLibrary(path string) error {
	file, err := filepath.Abs(path) // or the loader would search its own folders
	if err == nil {
		err = native.CheckLibrary(file)
	}
	if err == nil {
		_, err = loadLibrary.Try(file)
	}
	if err != nil {
		return fmt.Errorf("loading operators from %s: %w", path, err)
	}
	return nil
}
