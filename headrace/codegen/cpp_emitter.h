// From a loop to C++ source with GCC vector extensions.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

// How each instruction and type of a loop is written in C++.

/// The type of an element in memory. That of a vector of them is `name_of(type)`.
std::string_view cpp_element_type(Type type);

/// Calls the value of instruction 3 `v3`, and the current row of input 3 `in3`. A load is taken to
/// be a broadcast one: the others depend on the position in the row, which the caller knows. For
/// a reduction, it is the object that gathers it.
std::string cpp_expression(const Loop& loop, const Instruction& instruction);

struct CppKernel {
  /// Unique to the definition and to the parts of the prelude that it calls.
  std::string name;
  /// An exported `KernelFunction`, without the prelude.
  std::string definition;
};

/// Throws `ArgumentError` for a malformed loop.
CppKernel emit_cpp(const Loop& loop);

/// A whole source file. It must be compiled with contraction off.
std::string cpp_source_file(std::span<const CppKernel> kernels);

}  // namespace headrace::codegen
