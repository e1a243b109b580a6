// The loop IR: what one generated kernel computes, with no sizes or addresses in it.
#pragma once

#include <cstdint>
#include <vector>

namespace headrace::codegen {

enum class Type : std::uint8_t { f32, f64, boolean };

/// How an operand moves along the innermost loop.
enum class Access : std::uint8_t { contiguous, broadcast, strided };

struct Operand {
  Type type = Type::f32;
  Access access = Access::contiguous;
};

/// Arithmetic is IEEE and never contracted, so a value computed twice is the same both times.
enum class Opcode : std::uint8_t {
  load,    // inputs[a]
  scalar,  // the launch's scalars[a], converted to the instruction's type
  cast,    // a, converted to the instruction's type; to boolean is a != 0
  // clang-format off
  // Of one floating-point value.
  neg, abs, sqrt, exp, expm1, log, log1p, sin, cos, tanh, erf, sigmoid,
  // Of two. maximum and minimum keep NaN.
  add, sub, mul, div, maximum, minimum,
  // Of two floating-point values of one type, giving a boolean.
  less, less_equal, equal, not_equal,
  // Of booleans.
  logical_not, logical_and, logical_or,
  // clang-format on
  select,  // a ? b : c
};

/// `a`, `b` and `c` are indices of earlier instructions, unless the opcode says otherwise.
struct Instruction {
  Opcode opcode = Opcode::load;
  Type type = Type::f32;
  int a = -1;
  int b = -1;
  int c = -1;
};

/// Outputs are contiguous in iteration order. One may share its memory with a contiguous input
/// of its type: every load of an element comes before any store to it.
struct Loop {
  int depth = 1;
  std::vector<Operand> inputs;
  std::vector<Instruction> body;
  std::vector<int> outputs;  // the instructions whose values are stored
};

/// Computes the elements [begin, end), counted in iteration order, of a nest of `depth` loops.
/// `data` holds the inputs and then the outputs. `sizes[d]` is outermost first, and
/// `strides[i * depth + d]` is input i's, in elements.
using KernelFunction = void (*)(void* const* data, const std::int64_t* sizes,
                                const std::int64_t* strides, const double* scalars,
                                std::int64_t begin, std::int64_t end);

}  // namespace headrace::codegen
