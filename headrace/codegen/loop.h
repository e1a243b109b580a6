// The loop IR: what one generated kernel computes, with no sizes or addresses in it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace headrace::codegen {

/// Those from bf16 on are narrow: they can be loaded, cast and stored, but have no arithmetic.
enum class Type : std::uint8_t { f32, f64, boolean, i32, i64, bf16, f16, i8, u8, i16 };

/// How an operand moves along the innermost loop.
enum class Access : std::uint8_t {
  contiguous,
  broadcast,  // not at all within a row
  strided,
  repeated,  // not along the innermost loop, but along the row's others
};

struct Operand {
  Type type = Type::f32;
  Access access = Access::contiguous;
  /// Its buffer holds 0, 1, 2..., so a kernel may compute an element in place of loading it.
  bool is_iota = false;
};

/// Arithmetic is IEEE and never contracted, so a value computed twice is the same both times.
/// Integers wrap.
enum class Opcode : std::uint8_t {
  load,    // inputs[a]
  scalar,  // the launch's scalars[a], converted to the instruction's type
  cast,    // a, converted to the instruction's type; to boolean is a != 0
  // clang-format off
  // Of one number.
  neg, abs,
  // Of one floating-point number.
  sqrt, exp, expm1, log, log1p, sin, cos, tanh, erf, sigmoid,
  // Of two numbers, which for div are floating-point. maximum and minimum keep NaN.
  add, sub, mul, div, maximum, minimum,
  // Of two numbers of one type, giving a boolean.
  less, less_equal, equal, not_equal,
  // Of booleans, or bit by bit of integers.
  logical_not, logical_and, logical_or, logical_xor,
  // Of a floating-point value over its whole row. row_max keeps NaN.
  row_sum, row_max,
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

struct Output {
  int value = 0;  // the instruction
  /// Never `repeated`, and `broadcast` only for a value that is the same all along a row.
  Access access = Access::contiguous;
  /// Adds to what is there, which with a stride of 0 between rows sums columns. Only if contiguous.
  bool accumulates = false;
};

/// A row is the innermost `row_depth` loops. An output may share its memory with inputs that visit
/// each element at the same time as it does: every load there comes before any store.
struct Loop {
  int depth = 1;
  int row_depth = 1;  // more than 1 only if the loop reduces rows
  std::vector<Operand> inputs;
  std::vector<Instruction> body;
  std::vector<Output> outputs;
};

/// On the CPU a column's terms are added up in blocks of this many, each into a sum of its own, so
/// that the error stays small and no two threads add to one sum.
inline constexpr std::int64_t kTermsPerBlock = 32;

constexpr std::int64_t count_blocks(std::int64_t terms) {
  return (terms + kTermsPerBlock - 1) / kTermsPerBlock;
}

/// Computes the elements [begin, end), counted in iteration order, of a nest of `depth` loops. If
/// it reduces rows they must be whole ones. `data` holds the inputs, the outputs and then, if it
/// needs any, `scratch_bytes` aligned to 64. `sizes[d]` is outermost first, and
/// `strides[i * depth + d]` is that of `data[i]`, in elements.
using KernelFunction = void (*)(void* const* data, const std::int64_t* sizes,
                                const std::int64_t* strides, const double* scalars,
                                std::int64_t begin, std::int64_t end);

// What each opcode takes and gives, whichever language a loop is emitted in.

constexpr std::size_t kOpcodeCount = static_cast<std::size_t>(Opcode::select) + 1;

/// Whether a table can be indexed by opcode.
template <class Entry>
constexpr bool lists_every_opcode(const std::array<Entry, kOpcodeCount>& table) {
  std::size_t position = 0;
  for (const Entry& entry : table) {
    if (static_cast<std::size_t>(entry.opcode) != position++) return false;
  }
  return true;
}

/// The enumerator's spelling.
std::string_view name_of(Opcode opcode);
std::string_view name_of(Type type);

/// The type that holds a narrow type's values exactly. Any other type is its own.
Type widened(Type type);
std::int64_t bytes_of(Type type);
bool is_floating(Type type);

/// Whether it is a function that costs much more than a load.
bool is_costly(Opcode opcode);
bool is_reduction(Opcode opcode);
bool reduces_rows(std::span<const Instruction> body);
bool sums_columns(const Loop& loop);

/// Whether the types of each instruction's arguments and result suit its opcode.
bool is_well_typed(std::span<const Instruction> body);

/// The instructions whose values this one reads, in order.
std::vector<int> arguments_of(const Instruction& instruction);

/// Throws `ArgumentError` unless every index is in range and every type suits its opcode.
void verify(const Loop& loop);

}  // namespace headrace::codegen
