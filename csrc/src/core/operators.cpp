// Calls any operator through libtorch's boxed dispatcher, guided by the operator's own schema.
#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <bitset>

#include "compat/runtime.h"
#include "compat/tensors.h"
#include "core/preconditions.h"
#include "core/retry.h"
#include "core/runtime.h"

namespace gallop::core {
namespace {

using c10::IValue;
using c10::TypeKind;

constexpr size_t kMaxParameters = 128;

IValue read_value(Reader& in, const c10::Type& type, int64_t repeat);

IValue read_list(Reader& in, const c10::ListType& type, int64_t repeat) {
  c10::TypePtr element = type.getElementType();
  if (element->kind() == TypeKind::SymIntType) element = c10::IntType::get();
  compat::BoxedList list(element);
  if (in.peek() == GALLOP_INT && element->kind() == TypeKind::IntType) {
    list.resize(repeat, in.read<int64_t>());  // as Python takes stride=2 for int[2]
    return list;
  }
  const uint64_t count = in.take(GALLOP_LIST);
  list.reserve(count);
  for (uint64_t i = 0; i < count; ++i) list.push_back(read_value(in, *element, 1));
  return list;
}

IValue read_tensor(Reader& in) {
  const gallop_tag tag = in.peek();
  if (tag == GALLOP_BOOL || tag == GALLOP_INT || tag == GALLOP_FLOAT || tag == GALLOP_COMPLEX) {
    return compat::wrap_number(in.read<at::Scalar>());  // as in Python's x * 2
  }
  return in.read<at::Tensor>();
}

IValue read_value(Reader& in, const c10::Type& type, int64_t repeat) {
  switch (type.kind()) {
    case TypeKind::TensorType:
      return read_tensor(in);
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return in.read<int64_t>();
    case TypeKind::FloatType:
    case TypeKind::SymFloatType:
      return in.read<double>();
    case TypeKind::BoolType:
    case TypeKind::SymBoolType:
      return in.read<bool>();
    case TypeKind::NumberType:
      return in.read<at::Scalar>();
    case TypeKind::ComplexType:
      return in.read<at::Scalar>().toComplexDouble();
    case TypeKind::StringType:
      return in.read<std::string>();
    case TypeKind::ScalarTypeType:
      return in.read<at::ScalarType>();
    case TypeKind::DeviceObjType:
      return in.read<at::Device>();
    case TypeKind::LayoutType:
      return in.read<at::Layout>();
    case TypeKind::MemoryFormatType:
      return in.read<at::MemoryFormat>();
    case TypeKind::GeneratorType:
      return in.read<at::Generator>();
    case TypeKind::StorageType:  // Go has no storage type: a tensor stands for its own
      return in.read<at::Tensor>().storage();
    case TypeKind::OptionalType:
      if (in.take_none()) return {};
      return read_value(in, *type.expectRef<c10::OptionalType>().getElementType(), repeat);
    case TypeKind::ListType:
      return read_list(in, type.expectRef<c10::ListType>(), repeat);
    default:
      TORCH_CHECK(false, "Go cannot pass a value of type ", type.str());
  }
}

void write_value(Writer& out, const IValue& value, const c10::Type& type) {
  if (value.isTensor()) {
    out.write(value.toTensor());
  } else if (value.isNone()) {
    out.put(GALLOP_NONE);
  } else if (type.kind() == TypeKind::OptionalType) {
    write_value(out, value, *type.expectRef<c10::OptionalType>().getElementType());
  } else if (type.kind() == TypeKind::ScalarTypeType) {
    out.write(value.toScalarType());
  } else if (type.kind() == TypeKind::LayoutType) {
    out.write(value.toLayout());
  } else if (type.kind() == TypeKind::MemoryFormatType) {
    out.write(value.toMemoryFormat());
  } else if (value.isScalar()) {
    out.write(value.toScalar());
  } else if (value.isString()) {
    out.write(value.toStringRef());
  } else if (value.isDevice()) {
    out.write(value.toDevice());
  } else if (type.kind() == TypeKind::ListType) {
    out.put(GALLOP_LIST, value.toListRef().size());
    for (const IValue& item : value.toListRef()) {
      write_value(out, item, *type.expectRef<c10::ListType>().getElementType());
    }
  } else {
    TORCH_CHECK(false, "Go cannot receive a value of type ", type.str());
  }
}

const c10::Type& without_optional(const c10::Type& type) {
  const auto* optional = type.castRaw<c10::OptionalType>();
  return optional ? *optional->getElementType() : type;
}

// A dtype, a device and the like need no name as an option.
struct Implied {
  const char* name;
  TypeKind kind;
};

std::optional<Implied> implied_by(const Reader& in) {
  switch (in.peek()) {
    case GALLOP_DTYPE:
      return Implied{"dtype", TypeKind::ScalarTypeType};
    case GALLOP_DEVICE:
      return Implied{"device", TypeKind::DeviceObjType};
    case GALLOP_LAYOUT:
      return Implied{"layout", TypeKind::LayoutType};
    case GALLOP_MEMORY_FORMAT:
      return Implied{"memory_format", TypeKind::MemoryFormatType};
    case GALLOP_OBJECT:
      return Implied{"generator", TypeKind::GeneratorType};
    default:
      return std::nullopt;
  }
}

class Operator {
 public:
  Operator(c10::OperatorHandle handle, const std::optional<std::vector<std::string>>& params)
      : handle_(std::move(handle)), schema_(handle_.schema()), wrapped_(params.has_value()) {
    TORCH_CHECK(schema_.arguments().size() <= kMaxParameters, "too many parameters: ", schema_);
    if (params) {
      for (const std::string& name : *params) positions_.push_back(index_of(name));
    } else {
      for (size_t i = 0; i < schema_.arguments().size(); ++i) positions_.push_back(i);
    }
  }

  void operator()(Reader& in, Writer& out) const {
    torch::jit::Stack stack = read_arguments(in);
    if (precondition_) precondition_(stack);
    call(stack);
    for (size_t i = 0; i < stack.size(); ++i) {
      const c10::Argument& result = schema_.returns().at(i);
      if (wrapped_ && result.alias_info() && result.alias_info()->isWrite()) {
        out.put(GALLOP_NONE);
      } else {
        write_value(out, stack[i], *result.real_type());
      }
    }
  }

 private:
  void call(torch::jit::Stack& stack) const {
    if (mutates_) return handle_.callBoxed(stack);
    Rewind rewind(random_, stack);
    try {
      handle_.callBoxed(stack);
    } catch (const c10::OutOfMemoryError& error) {
      if (!rewind()) throw;
      throw Retryable(error.what_without_backtrace());
    }
  }

  size_t index_of(std::string_view name) const {
    const auto index = schema_.argumentIndexWithName(name);
    TORCH_CHECK(index, "no argument is called \"", name, "\" in ", schema_);
    return *index;
  }

  // Says which parameter the next value is for.
  size_t next_index(Reader& in, size_t& position) const {
    if (in.peek() == GALLOP_NAMED) {
      in.take(GALLOP_NAMED);
      return index_of(in.read_string());
    }
    const bool room = position < positions_.size();
    if (const auto implied = implied_by(in)) {
      if (!room ||
          without_optional(*schema_.arguments()[positions_[position]].real_type()).kind() !=
              implied->kind) {
        return index_of(implied->name);
      }
    }
    TORCH_CHECK(room, "too many arguments, or a nil option, for ", schema_);
    return positions_[position++];
  }

  torch::jit::Stack read_arguments(Reader& in) const {
    const auto& parameters = schema_.arguments();
    torch::jit::Stack stack(parameters.size());
    std::bitset<kMaxParameters> given;
    for (size_t position = 0; !in.done();) {
      const size_t i = next_index(in, position);
      const c10::Argument& parameter = parameters[i];
      TORCH_CHECK(!given[i], "argument \"", parameter.name(), "\" is given twice");
      given[i] = true;
      try {
        stack[i] = read_value(in, *parameter.real_type(), parameter.N().value_or(1));
      } catch (const c10::Error& error) {
        TORCH_CHECK(false, "argument \"", parameter.name(), "\": ", error.msg());
      }
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (given[i]) continue;
      if (parameters[i].default_value()) {
        stack[i] = *parameters[i].default_value();
      } else {
        TORCH_CHECK(parameters[i].real_type()->kind() == TypeKind::OptionalType, "argument \"",
                    parameters[i].name(), "\" is missing in ", schema_);
      }
    }
    return stack;
  }

  c10::OperatorHandle handle_;
  c10::FunctionSchema schema_;
  Precondition precondition_ = precondition_of(schema_);
  // The schemas of the normalisations do not say that they write their running statistics.
  bool mutates_ = schema_.is_mutable() || schema_.argumentIndexWithName("running_mean");
  bool random_ = handle_.hasTag(at::Tag::nondeterministic_seeded);
  bool wrapped_;
  std::vector<size_t> positions_;
};

std::string overloads_of(const std::string& name) {
  std::string list;
  for (const auto& other : c10::Dispatcher::singleton().getAllOpNames()) {
    if (other.name == name) list += (list.empty() ? "; it has " : ", ") + c10::toString(other);
  }
  return list;
}

// For each parameter or result: its name, its type, and whether it has a default, is written in
// place, and is an out argument.
void write_parameters(Writer& out, const std::vector<c10::Argument>& parameters) {
  out.write(parameters.size());
  for (const c10::Argument& p : parameters) {
    out.write(std::tuple(p.name(), p.real_type()->str(), p.default_value().has_value(),
                         p.alias_info() != nullptr && p.alias_info()->isWrite(), p.is_out()));
  }
}

// Writes nothing for an operator that does not exist.
void write_schema(Writer& out, const c10::OperatorName& name) {
  const auto handle = c10::Dispatcher::singleton().findSchema(name);
  if (!handle) return;
  out.write(std::tuple(c10::toString(name), c10::toString(handle->schema())));
  write_parameters(out, handle->schema().arguments());
  write_parameters(out, handle->schema().returns());
}

c10::OperatorName split_overload(const std::string& name) {
  const size_t dot = name.find('.');
  return {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)};
}

const Definitions kOperatorsFunctions{[] {
  define("operators.schemas", [](Writer& out) {
    for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) write_schema(out, name);
  });
  define("operators.schema",
         [](Writer& out, const std::string& name) { write_schema(out, split_overload(name)); });
  define("operators.load_library", [](const std::string& path) {
    TORCH_CHECK(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr, dlerror());
  });
}};

}  // namespace

Function find_operator(const std::string& name,
                       const std::optional<std::vector<std::string>>& params) {
  const c10::OperatorName split = split_overload(name);
  const auto handle = c10::Dispatcher::singleton().findSchema(split);
  TORCH_CHECK(handle, "the loaded libtorch has no such operator", overloads_of(split.name));
  return Operator(*handle, params);
}

}  // namespace gallop::core
