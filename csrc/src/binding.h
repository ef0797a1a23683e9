// Makes C++ functions callable from Go. A source file lists its own:
//
//   const Definitions kTensorFunctions{[] {
//     define("tensor.sizes", [](const at::Tensor& t) { return t.sizes(); });
//   }};
//
// Parameters and results may be bool, integers, double, std::string, at::Scalar, at::Tensor,
// at::ScalarType, at::Device, at::Layout, at::MemoryFormat, at::Generator, a std::shared_ptr to
// anything (a *native.Object in Go), and std::optional and std::vector of these. Parameters may
// also be Callback and Bytes; a result may be a tuple. A nil tensor is accepted only as an
// optional. An exception becomes the call's error.
#pragma once

#include "wire.h"

namespace gallop {

using Function = std::function<void(Reader& args, Writer& results)>;

// Defines a function that reads its own arguments.
void define_raw(const char* name, Function function);

template <class Lambda, class Result, class... Params>
void define_with(const char* name, Lambda lambda, Result (Lambda::*)(Params...) const) {
  define_raw(name, [lambda](Reader& in, Writer& out) {
    // Braces fix the order of evaluation.
    std::tuple<std::decay_t<Params>...> args{in.read<std::decay_t<Params>>()...};
    TORCH_CHECK(in.done(), "too many arguments");
    if constexpr (std::is_void_v<Result>) {
      std::apply(lambda, std::move(args));
    } else {
      out.write(std::apply(lambda, std::move(args)));
    }
  });
}

template <class Lambda>
void define(const char* name, Lambda lambda) {
  define_with(name, lambda, &Lambda::operator());
}

// libtorch's lists have an undefined tensor where Go's have nil.
inline std::vector<at::Tensor> undefined_for_none(
    const std::vector<std::optional<at::Tensor>>& list) {
  std::vector<at::Tensor> tensors;
  for (const auto& tensor : list) tensors.push_back(tensor.value_or(at::Tensor()));
  return tensors;
}

// Runs its argument when the library is loaded.
struct Definitions {
  explicit Definitions(void (*define_all)()) { define_all(); }
};

}  // namespace gallop
