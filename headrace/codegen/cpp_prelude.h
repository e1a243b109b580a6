// The types and functions that generated C++ calls, as pieces of source taken on demand.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace headrace::codegen {

/// Source that defines the function `name`, and may call those of earlier pieces.
struct PreludePiece {
  std::string_view name;
  std::string source;
};

/// The vector types, and every piece that `code` calls, directly or not. It leaves the namespace
/// `headrace_kernels` open for `code`.
std::string cpp_prelude(std::string_view code);

// The loads and stores of the C++ prelude.

/// Each is overloaded on the type of an element in memory.
std::vector<PreludePiece> cpp_memory_pieces();

}  // namespace headrace::codegen
