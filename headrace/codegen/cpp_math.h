// The mathematical functions of the C++ prelude.
#pragma once

#include <vector>

#include "headrace/codegen/cpp_prelude.h"

namespace headrace::codegen {

/// Each function that an opcode names is defined for `f32` and for `f64_half`.
std::vector<PreludePiece> cpp_math_pieces();

}  // namespace headrace::codegen
