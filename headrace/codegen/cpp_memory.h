// The loads and stores of the C++ prelude.
#pragma once

#include <vector>

#include "headrace/codegen/cpp_prelude.h"

namespace headrace::codegen {

/// Each is overloaded on the type of an element in memory.
std::vector<PreludePiece> cpp_memory_pieces();

}  // namespace headrace::codegen
