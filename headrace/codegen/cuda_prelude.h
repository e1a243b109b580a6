// The types and functions that generated CUDA calls.
#pragma once

#include <string_view>

namespace headrace::codegen {

/// All that only a GPU can run: its PTX, and its accesses to memory.
std::string_view cuda_intrinsics();

/// The rest, which follows them.
std::string_view cuda_prelude();

}  // namespace headrace::codegen
