// Reads and writes the words that gallop.h describes.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <vector>

#include "gallop.h"

namespace gallop::core {

// Any C++ value, owned by a handle in Go.
struct Object {
  std::shared_ptr<void> value;
  const std::type_info* type;
};

// The Go buffer attached to a call. It is valid only during that call.
struct Bytes {
  void* data = nullptr;
  size_t size = 0;
};

class Reader;
class Writer;

// A Go function. Copies share it, and Go forgets it when the last one goes. Any thread may call it.
class Callback {
 public:
  explicit Callback(uintptr_t id);
  // Passes its results to `read`, or throws if it panicked.
  void invoke(Writer& args, const std::function<void(Reader&)>& read) const;
  template <class Result = void, class... Args>
  Result call(const Args&... args) const;

 private:
  std::shared_ptr<const uintptr_t> id_;
};

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Args>
inline constexpr bool kIs<Template<Args...>, Template> = true;

// A type that reads itself from the arguments, for a value that may take several forms.
template <class T>
concept SelfReading = requires(Reader& in) {
  T(in);
  T::wire_type();
};

// The enumerations of gallop.h cross as integers. libtorch's are scoped, and have tags of their
// own.
template <class T>
concept Integer = std::is_integral_v<T> || (std::is_enum_v<T> && std::is_convertible_v<T, int>);

// Stands for a value of any type.
struct Any {};

// Names what Reader::read<T> accepts, such as "[]?tensor" for a list of tensors that may be nil.
template <class T>
std::string wire_type_of() {
  if constexpr (SelfReading<T>) return T::wire_type();
  if constexpr (kIs<T, std::optional>) return "?" + wire_type_of<typename T::value_type>();
  if constexpr (kIs<T, std::vector>) return "[]" + wire_type_of<typename T::value_type>();
  if constexpr (kIs<T, std::shared_ptr> || std::is_same_v<T, at::Generator>) return "object";
  if constexpr (std::is_same_v<T, bool>) return "bool";
  if constexpr (Integer<T>) return "int";
  if constexpr (std::is_same_v<T, double>) return "float";
  if constexpr (std::is_same_v<T, std::string>) return "string";
  if constexpr (std::is_same_v<T, at::Scalar>) return "scalar";
  if constexpr (std::is_same_v<T, at::Tensor>) return "tensor";
  if constexpr (std::is_same_v<T, at::ScalarType>) return "dtype";
  if constexpr (std::is_same_v<T, at::Device>) return "device";
  if constexpr (std::is_same_v<T, at::Layout>) return "layout";
  if constexpr (std::is_same_v<T, at::MemoryFormat>) return "memory_format";
  if constexpr (std::is_same_v<T, Callback>) return "callback";
  if constexpr (std::is_same_v<T, Bytes>) return "bytes";
  if constexpr (std::is_same_v<T, Any>) return "any";
  return "";  // not an argument
}

// Takes values from Go in order, and throws if one has the wrong type.
class Reader {
 public:
  Reader(const uint64_t* words, size_t length, Bytes bytes)
      : next_(words), end_(words + length), bytes_(bytes) {}

  bool done() const { return next_ == end_; }
  gallop_tag peek() const;
  // Takes a value's first word and returns its aux bits.
  uint64_t take(gallop_tag tag);
  bool take_none();
  std::string_view read_string();
  const Object& read_object();
  // Returns a reader of the values that are left, and leaves none here.
  Reader take_rest();

  template <class T>
  T read() {
    if constexpr (SelfReading<T>) {
      return T(*this);
    } else if constexpr (kIs<T, std::optional>) {
      return take_none() ? T() : T(read<typename T::value_type>());
    } else if constexpr (kIs<T, std::vector>) {
      T list;
      for (uint64_t n = take(GALLOP_LIST); n > 0; --n) {
        list.push_back(read<typename T::value_type>());
      }
      return list;
    } else if constexpr (kIs<T, std::shared_ptr>) {
      using Held = typename T::element_type;
      return std::static_pointer_cast<Held>(read_held(typeid(Held)));
    } else if constexpr (std::is_same_v<T, bool>) {
      return take(GALLOP_BOOL) != 0;
    } else if constexpr (Integer<T>) {
      return static_cast<T>(read_int());
    } else if constexpr (std::is_same_v<T, std::string>) {
      return std::string(read_string());
    } else {
      return read_one(static_cast<T*>(nullptr));
    }
  }

 private:
  uint64_t word() { return *next_++; }
  int64_t read_int();
  std::shared_ptr<void> read_held(const std::type_info& type);
  // The argument only picks the overload.
  double read_one(double*);
  at::Scalar read_one(at::Scalar*);
  at::Tensor read_one(at::Tensor*);
  at::ScalarType read_one(at::ScalarType*);
  at::Device read_one(at::Device*);
  at::Layout read_one(at::Layout*);
  at::MemoryFormat read_one(at::MemoryFormat*);
  at::Generator read_one(at::Generator*);
  Callback read_one(Callback*);
  Bytes read_one(Bytes*) { return bytes_; }

  const uint64_t* next_;
  const uint64_t* end_;
  Bytes bytes_;
};

// Collects values for Go. It owns the handles among them until they are handed over.
class Writer {
 public:
  Writer() = default;
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() { clear(); }

  void put(gallop_tag tag, uint64_t aux = 0) { words_.push_back(tag | aux << 8); }
  void clear() noexcept;
  // Passes ownership of the handles to whoever reads the words.
  c10::SmallVectorImpl<uint64_t>& hand_over() {
    handles_.clear();
    return words_;
  }

  // An undefined tensor, an empty optional and a null pointer are all written as none. A tuple is
  // written as several values.
  template <class T>
  void write(const T& value) {
    if constexpr (kIs<T, std::optional>) {
      if (!value) return put(GALLOP_NONE);
      write(*value);
    } else if constexpr (kIs<T, std::vector> || kIs<T, c10::ArrayRef>) {
      put(GALLOP_LIST, value.size());
      for (const auto& item : value) write(item);
    } else if constexpr (kIs<T, std::tuple> || kIs<T, std::pair>) {
      std::apply([this](const auto&... items) { (write(items), ...); }, value);
    } else if constexpr (kIs<T, std::shared_ptr>) {
      write_object(value, typeid(typename T::element_type));
    } else if constexpr (std::is_same_v<T, bool>) {
      put(GALLOP_BOOL, value);
    } else if constexpr (Integer<T>) {
      put(GALLOP_INT);
      words_.push_back(static_cast<uint64_t>(static_cast<int64_t>(value)));
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      write_string(value);
    } else {
      write_one(value);
    }
  }

 private:
  void write_string(std::string_view text);
  void write_object(std::shared_ptr<void> value, const std::type_info& type);
  void write_handle(gallop_tag tag, uint64_t aux, uintptr_t handle);
  void write_one(double value);
  void write_one(const at::Scalar& value);
  void write_one(const at::Tensor& tensor);
  void write_one(at::ScalarType dtype);
  void write_one(at::Device device);
  void write_one(at::Layout layout);
  void write_one(at::MemoryFormat format);
  void write_one(const at::Generator& generator);

  c10::SmallVector<uint64_t, GALLOP_REPLY_WORDS> words_;
  c10::SmallVector<uintptr_t, 4> handles_;
};

template <class Result, class... Args>
Result Callback::call(const Args&... args) const {
  Writer out;
  (out.write(args), ...);
  if constexpr (std::is_void_v<Result>) {
    invoke(out, [](Reader&) {});
  } else {
    std::optional<Result> result;
    invoke(out, [&](Reader& in) { result.emplace(in.read<Result>()); });
    return std::move(*result);
  }
}

void release_handle(uintptr_t handle) noexcept;

}  // namespace gallop::core
