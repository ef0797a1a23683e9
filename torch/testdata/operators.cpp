// A library of custom operators, for the tests of LoadLibrary and of each kind of value.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

// Leaves its arguments on the stack, as its results.
static void echo(const c10::OperatorHandle&, c10::Stack*) {}

TORCH_LIBRARY(example, library) {
  library.def("scale(Tensor x, float factor=2.) -> Tensor",
              [](const at::Tensor& x, double factor) { return x.mul(factor); });
  library.def("fail() -> ()", []() -> void { throw 42; });
  library.def(
      "echo(str a, bool[] b, float[] c, int? d, complex e, Scalar f, Device g, Layout h, "
      "MemoryFormat i, ScalarType j, Tensor?[] k) -> (str, bool[], float[], int?, complex, Scalar, "
      "Device, Layout, MemoryFormat, ScalarType, Tensor?[])",
      torch::CppFunction::makeFromBoxedFunction<echo>());
}
