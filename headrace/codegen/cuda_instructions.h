// How each instruction and type of a loop is written in CUDA.
#pragma once

#include <string>
#include <string_view>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

/// The type of an element in memory. That of a value is `name_of(type)`.
std::string_view cuda_element_type(Type type);

/// As `cpp_expression`.
std::string cuda_expression(const Instruction& instruction);

}  // namespace headrace::codegen
