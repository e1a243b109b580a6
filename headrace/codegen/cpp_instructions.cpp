// The table of C++ expressions, one for each opcode.
#include "headrace/codegen/cpp_instructions.h"

#include <algorithm>
#include <array>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/codegen/opcodes.h"
#include "headrace/codegen/source_writer.h"

namespace headrace::codegen {
namespace {

struct Spelling {
  Opcode opcode;
  std::string_view pattern;
  /// Whether the pattern takes and gives a whole f64 or i64, and not one of its two registers.
  bool whole = false;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {Opcode::load, "load_one(inN)", true},
    {Opcode::scalar, "to_V(splat(scalars[N]))", true},
    {Opcode::cast, "to_V(A)", true},
    {Opcode::neg, "-A"},
    {Opcode::abs, "abs(A)"},
    {Opcode::sqrt, "sqrt(A)"},
    {Opcode::exp, "exp(A)"},
    {Opcode::expm1, "expm1(A)"},
    {Opcode::log, "log(A)"},
    {Opcode::log1p, "log1p(A)"},
    {Opcode::sin, "sin(A)"},
    {Opcode::cos, "cos(A)"},
    {Opcode::tanh, "tanh(A)"},
    {Opcode::erf, "erf(A)"},
    {Opcode::sigmoid, "sigmoid(A)"},
    {Opcode::add, "A + B"},
    {Opcode::sub, "A - B"},
    {Opcode::mul, "A * B"},
    {Opcode::div, "A / B"},
    {Opcode::maximum, "maximum(A, B)"},
    {Opcode::minimum, "minimum(A, B)"},
    {Opcode::less, "A < B"},
    {Opcode::less_equal, "A <= B"},
    {Opcode::equal, "A == B"},
    {Opcode::not_equal, "A != B"},
    {Opcode::logical_not, "~A"},
    {Opcode::logical_and, "A & B"},
    {Opcode::logical_or, "A | B"},
    {Opcode::logical_xor, "A ^ B"},
    {Opcode::row_sum, "Sum"},  // the class that gathers it
    {Opcode::row_max, "Max"},
    {Opcode::select, "A ? B : C"},
});
static_assert(lists_every_opcode(kSpellings));

Type type_of_value(const Loop& loop, int value) {
  return loop.body[static_cast<size_t>(value)].type;
}

/// `half` is ".low", ".high", or empty for the whole value.
std::string spell_value(const Loop& loop, int value, std::string_view half) {
  const bool is_mask = !half.empty() && type_of_value(loop, value) == Type::boolean;
  return is_mask ? concat("convert<i64>(v", value, ")", half) : concat("v", value, half);
}

std::string spell_half(const Loop& loop, const Instruction& instruction, std::string_view half) {
  return spell(kSpellings.at(static_cast<size_t>(instruction.opcode)).pattern, instruction,
               [&](int value) { return spell_value(loop, value, half); });
}

bool is_computed_in_halves(const Loop& loop, const Instruction& instruction) {
  return !kSpellings.at(static_cast<size_t>(instruction.opcode)).whole &&
         std::ranges::any_of(arguments_of(instruction),
                             [&](int value) { return bytes_of(type_of_value(loop, value)) == 8; });
}

}  // namespace

std::string_view cpp_element_type(Type type) {
  constexpr auto kElementTypes = std::to_array<std::string_view>({
      "float",
      "double",
      "bool_bits",
      "int",
      "int64",
      "bf16_bits",
      "f16_bits",
      "signed char",
      "byte",
      "short",
  });
  return kElementTypes.at(static_cast<size_t>(type));
}

std::string cpp_expression(const Loop& loop, const Instruction& instruction) {
  if (is_reduction(instruction.opcode)) {
    return concat(kSpellings.at(static_cast<size_t>(instruction.opcode)).pattern,
                  instruction.type == Type::f64 ? "<f64_half>()" : "<f32>()");
  }
  if (instruction.opcode == Opcode::cast) {
    const Type from = type_of_value(loop, instruction.a);
    if (from == Type::boolean)
      return concat("to_", name_of(instruction.type), "(-v", instruction.a, ")");
    if (widened(from) == instruction.type) return concat("v", instruction.a);
  }
  if (instruction.opcode == Opcode::scalar && instruction.type == Type::f32) {
    return concat("splat((float)scalars[", instruction.a,
                  "])");  // the same, but quicker to compile
  }
  if (!is_computed_in_halves(loop, instruction)) return spell_half(loop, instruction, "");
  const std::string halves =
      concat(spell_half(loop, instruction, ".low"), ", ", spell_half(loop, instruction, ".high"));
  return instruction.type == Type::boolean ? concat("narrow(", halves, ")")
                                           : concat("{", halves, "}");
}

}  // namespace headrace::codegen
