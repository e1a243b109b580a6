// From a loop to C++ source with GCC vector extensions.
#pragma once

#include <span>
#include <string>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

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
