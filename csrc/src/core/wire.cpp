#include "core/wire.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "compat/tensors.h"

namespace gallop::core {
namespace {

const char* describe(gallop_tag tag) {
  static constexpr const char* kNames[] = {
      "nil",      "a bool",          "an integer", "a float",        "a complex number",
      "a string", "a tensor",        "an object",  "a dtype",        "a device",
      "a layout", "a memory format", "a list",     "a named option", "a function"};
  return kNames[tag];
}

constexpr size_t words_for(size_t bytes) { return (bytes + 7) / 8; }

}  // namespace

void release_handle(uintptr_t handle) noexcept {
  if (handle & 1) {
    delete reinterpret_cast<Object*>(handle - 1);
  } else {
    compat::release_tensor(handle);
  }
}

gallop_tag Reader::peek() const {
  TORCH_CHECK(!done(), "too few arguments");
  return static_cast<gallop_tag>(*next_ & 0xff);
}

uint64_t Reader::take(gallop_tag tag) {
  TORCH_CHECK(peek() == tag, "expected ", describe(tag), " but got ", describe(peek()));
  return word() >> 8;
}

bool Reader::take_none() {
  if (peek() != GALLOP_NONE) return false;
  ++next_;
  return true;
}

Reader Reader::take_rest() {
  const Reader rest = *this;
  next_ = end_;
  return rest;
}

std::string_view Reader::read_string() {
  const size_t size = take(GALLOP_STRING);
  const std::string_view text(reinterpret_cast<const char*>(next_), size);
  next_ += words_for(size);
  return text;
}

const Object& Reader::read_object() {
  take(GALLOP_OBJECT);
  return *reinterpret_cast<Object*>(word() - 1);
}

std::shared_ptr<void> Reader::read_held(const std::type_info& type) {
  const Object& object = read_object();
  TORCH_CHECK(*object.type == type, "expected a ", c10::demangle(type.name()), " but got a ",
              c10::demangle(object.type->name()));
  return object.value;
}

int64_t Reader::read_int() {
  take(GALLOP_INT);
  return static_cast<int64_t>(word());
}

double Reader::read_one(double*) {
  if (peek() == GALLOP_INT) return static_cast<double>(read_int());
  take(GALLOP_FLOAT);
  return std::bit_cast<double>(word());
}

at::Scalar Reader::read_one(at::Scalar*) {
  switch (peek()) {
    case GALLOP_BOOL:
      return read<bool>();
    case GALLOP_INT:
      return read_int();
    case GALLOP_FLOAT:
      return read<double>();
    case GALLOP_COMPLEX: {
      take(GALLOP_COMPLEX);
      const double real = std::bit_cast<double>(word());
      return c10::complex<double>(real, std::bit_cast<double>(word()));
    }
    default:
      TORCH_CHECK(false, "expected a number but got ", describe(peek()));
  }
}

at::Tensor Reader::read_one(at::Tensor*) {
  take(GALLOP_TENSOR);
  return compat::from_handle(word());
}

at::ScalarType Reader::read_one(at::ScalarType*) {
  const uint64_t code = take(GALLOP_DTYPE);
  TORCH_CHECK(code >= 1 && code <= static_cast<uint64_t>(at::ScalarType::Undefined), "DType(", code,
              ") is not a dtype of this libtorch");
  return static_cast<at::ScalarType>(code - 1);
}

at::Device Reader::read_one(at::Device*) {
  const uint64_t code = take(GALLOP_DEVICE);
  const int index = static_cast<int>(code & 0xff) - 1;
  TORCH_CHECK(code >> 8 < c10::COMPILE_TIME_MAX_DEVICE_TYPES && index <= 127 &&
                  (code >> 8 != 0 || index <= 0),
              "Device(", code, ") is not a device");
  return {static_cast<c10::DeviceType>(code >> 8), static_cast<c10::DeviceIndex>(index)};
}

at::Layout Reader::read_one(at::Layout*) {
  const uint64_t code = take(GALLOP_LAYOUT);
  TORCH_CHECK(code < static_cast<uint64_t>(at::Layout::NumOptions), code, " is not a layout");
  return static_cast<at::Layout>(code);
}

at::MemoryFormat Reader::read_one(at::MemoryFormat*) {
  const uint64_t code = take(GALLOP_MEMORY_FORMAT);
  TORCH_CHECK(code < static_cast<uint64_t>(at::MemoryFormat::NumOptions), code,
              " is not a memory format");
  return static_cast<at::MemoryFormat>(code);
}

at::Generator Reader::read_one(at::Generator*) { return *read<std::shared_ptr<at::Generator>>(); }

Callback Reader::read_one(Callback*) {
  take(GALLOP_CALLBACK);
  return Callback(word());
}

void Writer::clear() noexcept {
  for (const uintptr_t handle : handles_) release_handle(handle);
  handles_.clear();
  words_.clear();
}

void Writer::write_string(std::string_view text) {
  put(GALLOP_STRING, text.size());
  const size_t start = words_.size();
  words_.resize(start + words_for(text.size()));
  if (!text.empty()) std::memcpy(words_.data() + start, text.data(), text.size());
}

void Writer::write_handle(gallop_tag tag, uint64_t aux, uintptr_t handle) {
  handles_.push_back(handle);
  put(tag, aux);
  words_.push_back(handle);
}

void Writer::write_object(std::shared_ptr<void> value, const std::type_info& type) {
  if (!value) return put(GALLOP_NONE);
  write_handle(GALLOP_OBJECT, 0,
               reinterpret_cast<uintptr_t>(new Object{std::move(value), &type}) + 1);
}

void Writer::write_one(double value) {
  put(GALLOP_FLOAT);
  words_.push_back(std::bit_cast<uint64_t>(value));
}

void Writer::write_one(const at::Scalar& value) {
  if (value.isBoolean()) {
    write(value.toBool());
  } else if (value.isIntegral(false)) {
    write(value.toLong());
  } else if (value.isComplex()) {
    const auto number = value.toComplexDouble();
    put(GALLOP_COMPLEX);
    words_.push_back(std::bit_cast<uint64_t>(number.real()));
    words_.push_back(std::bit_cast<uint64_t>(number.imag()));
  } else {
    write(value.toDouble());
  }
}

void Writer::write_one(const at::Tensor& tensor) {
  if (!tensor.defined()) return put(GALLOP_NONE);
  // The allocator counts CPU memory; an accelerator's is charged to the handle.
  const bool charged = !tensor.is_cpu() && !tensor.is_meta() && tensor.has_storage();
  // An expanded tensor has more elements than memory.
  const uint64_t bytes = charged ? std::min(tensor.nbytes(), tensor.storage().nbytes()) : 0;
  write_handle(GALLOP_TENSOR, charged ? bytes << 8 | tensor.get_device() : 0,
               compat::to_handle(tensor));
}

void Writer::write_one(at::ScalarType dtype) {
  put(GALLOP_DTYPE, static_cast<uint64_t>(dtype) + 1);
}

void Writer::write_one(at::Device device) {
  const uint64_t index = device.is_cpu() ? 0 : device.index() + 1;
  put(GALLOP_DEVICE, static_cast<uint64_t>(device.type()) << 8 | index);
}

void Writer::write_one(at::Layout layout) { put(GALLOP_LAYOUT, static_cast<uint64_t>(layout)); }

void Writer::write_one(at::MemoryFormat format) {
  put(GALLOP_MEMORY_FORMAT, static_cast<uint64_t>(format));
}

void Writer::write_one(const at::Generator& generator) {
  write(std::make_shared<at::Generator>(generator));
}

}  // namespace gallop::core
