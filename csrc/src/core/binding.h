// Makes C++ functions callable from Go. A source file lists its own:
//
//   const Definitions kTensorFunctions{[] {
//     define("tensor.sizes", [](const at::Tensor& t) { return t.sizes(); });
//   }};
//
// Parameters and results may be bool, integers, gallop.h's enums, double, std::string, at::Scalar,
// at::Tensor, at::ScalarType, at::Device, at::Layout, at::MemoryFormat, at::Generator, a
// std::shared_ptr to anything (a *native.Object in Go), and std::optional and std::vector of these.
// A nil tensor is accepted only as an optional. A result may be a tuple. An exception becomes the
// call's error.
//
// Parameters may also be Callback, Bytes, Rest, or a type that is SelfReading. A Writer& takes no
// argument: it is for a function whose results vary in number.
#pragma once

#include "core/wire.h"

namespace gallop::core {

using Function = std::function<void(Reader& args, Writer& results)>;

// The arguments that are left, any number of them, for the function to read one by one.
template <class T>
struct Rest {
  explicit Rest(Reader& in) : values(in.take_rest()) {}
  static std::string wire_type() { return "..." + wire_type_of<T>(); }

  Reader values;
};

// `parameters` holds each one's wire_type_of, which a test compares with the calls in Go.
void add_function(const char* name, std::vector<std::string> parameters, Function function);

// What holds an argument during the call.
template <class Param>
using Argument = std::conditional_t<std::is_same_v<Param, Writer&>, Writer&, std::decay_t<Param>>;

template <class T>
T read_argument(Reader& in, Writer& out) {
  if constexpr (std::is_same_v<T, Writer&>) {
    return out;
  } else {
    return in.read<T>();
  }
}

// If a name is defined twice, the shim refuses to load.
template <class Result, class... Params>
void define(const char* name, Result (*function)(Params...)) {
  add_function(name, {wire_type_of<std::decay_t<Params>>()...},
               [function](Reader& in, Writer& out) {
                 // Braces fix the order of evaluation.
                 std::tuple<Argument<Params>...> args{read_argument<Argument<Params>>(in, out)...};
                 TORCH_CHECK(in.done(), "too many arguments");
                 if constexpr (std::is_void_v<Result>) {
                   std::apply(function, std::move(args));
                 } else {
                   out.write(std::apply(function, std::move(args)));
                 }
               });
}

// Lambdas of one signature share the code above, which keeps the build short.
template <class Lambda>
  requires std::is_class_v<Lambda>
void define(const char* name, Lambda lambda) {
  define(name, +lambda);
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

}  // namespace gallop::core

// Every folder defines functions, so these need no prefix.
namespace gallop {
using core::Callback;
using core::define;
using core::Definitions;
}  // namespace gallop
