// What operators do not cover: a tensor's properties, copies to and from Go, and generators.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include <cstring>

#include "compat/generator.h"
#include "compat/tensors.h"
#include "core/binding.h"
#include "lazy/deferred.h"

namespace gallop::core {
namespace {

at::Tensor from_go(Bytes bytes, const std::vector<int64_t>& shape, at::ScalarType dtype) {
  at::Tensor tensor = at::empty(shape, dtype);
  TORCH_CHECK(tensor.nbytes() == bytes.size, "shape ", tensor.sizes(), " needs ", tensor.nbytes(),
              " bytes of ", dtype, ", but there are ", bytes.size);
  if (bytes.size > 0) std::memcpy(tensor.mutable_data_ptr(), bytes.data, bytes.size);
  return tensor;
}

// One copy covers strides, a change of dtype and the trip from a device.
void to_go(Bytes bytes, const at::Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK(tensor.layout() == at::kStrided, "cannot copy a ", tensor.layout(),
              " tensor: make it dense first");
  TORCH_CHECK(tensor.numel() * c10::elementSize(dtype) == bytes.size,
              "the tensor changed size while it was copied");
  if (bytes.size == 0) return;
  const c10::AutoGradMode no_grad(false);
  at::from_blob(bytes.data, tensor.sizes(), dtype).copy_(tensor);
}

// The result holds the storage, so that the address stays valid if the tensor is given other data.
auto memory_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
                  !tensor.is_conj() && !tensor.is_neg(),
              "only a contiguous CPU tensor can be seen as bytes");
  lazy::materialize(tensor);
  return std::tuple(std::make_shared<c10::Storage>(tensor.storage()),
                    reinterpret_cast<uintptr_t>(tensor.mutable_data_ptr()), tensor.nbytes());
}

// pin_memory keeps a tensor's strides, so it fails on an expanded one and copies the gaps of a
// slice.
at::Tensor pinned(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor.pin_memory();
  return tensor.contiguous().pin_memory();
}

const Definitions kTensorFunctions{[] {
  using at::Tensor;
  define("tensor.from_go", from_go);
  define("tensor.to_go", to_go);
  define("tensor.memory", memory_of);
  define("tensor.over_memory", [](uintptr_t address, int64_t count, at::ScalarType dtype) {
    return at::from_blob(reinterpret_cast<void*>(address), {count}, dtype);
  });
  define("tensor.handle", [](const Tensor& t) { return t; });
  define("tensor.pinned", pinned);
  define("tensor.shape", [](const Tensor& t) { return t.sizes(); });
  define("tensor.strides", [](const Tensor& t) { return t.strides(); });
  define("tensor.size", [](const Tensor& t, int64_t dim) { return t.size(dim); });
  define("tensor.dims", [](const Tensor& t) { return t.dim(); });
  define("tensor.numel", [](const Tensor& t) { return t.numel(); });
  define("tensor.is_contiguous", [](const Tensor& t) { return t.is_contiguous(); });
  define("tensor.dtype", [](const Tensor& t) { return t.scalar_type(); });
  define("tensor.device", [](const Tensor& t) { return t.device(); });
  define("tensor.layout", [](const Tensor& t) { return t.layout(); });
  define("tensor.shares_storage", [](const Tensor& a, const Tensor& b) {
    // is_alias_of would ask for the address of a storage that has no memory.
    return a.has_storage() && b.has_storage() &&
           compat::storage_identity_of(a) == compat::storage_identity_of(b);
  });
  // Two live tensors of one dtype, shape and strides are the same view if these are equal, which
  // lets a weight file store tied tensors once.
  define("views.identity", [](const Tensor& t) {
    return std::tuple(compat::storage_identity_of(t), t.storage_offset(), t.is_conj(), t.is_neg());
  });

  define("generator.new", [](at::Device device, uint64_t seed) {
    if (device.is_cpu()) return compat::new_cpu_generator(seed);
    at::Generator generator = at::globalContext()
                                  .getAcceleratorHooksInterface(device.type())
                                  .getNewGenerator(device.index());
    generator.set_current_seed(seed);
    return generator;
  });
  define("generator.default",
         [](at::Device device) { return at::globalContext().defaultGenerator(device); });
  define("generator.seed_all", [](uint64_t seed) { at::manual_seed(seed); });
  define("generator.seed", [](at::Generator generator, uint64_t seed) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  });
  define("generator.initial_seed",
         [](at::Generator generator) { return static_cast<int64_t>(generator.current_seed()); });
  define("generator.state", [](at::Generator generator) {
    const std::lock_guard lock(generator.mutex());
    return generator.get_state();
  });
  define("generator.set_state", [](at::Generator generator, const Tensor& state) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  });
}};

}  // namespace
}  // namespace gallop::core
