#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

namespace gallop::core {

// Throws if an operator must not be given these arguments.
using Precondition = std::function<void(const std::vector<c10::IValue>& arguments)>;

// Returns null for most operators.
Precondition precondition_of(const c10::FunctionSchema& schema);

}  // namespace gallop::core
