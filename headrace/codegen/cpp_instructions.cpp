// The table of C++ expressions, one for each opcode.
#include "headrace/codegen/cpp_instructions.h"

#include <algorithm>
#include <array>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/codegen/opcodes.h"

namespace headrace::codegen {
namespace {

/// A, B and C stand for the arguments, N for the number `a`, and V for the result's type.
struct Spelling {
  Opcode opcode;
  std::string_view pattern;
  /// Whether the pattern takes and gives a whole f64, and not one of its two registers.
  bool whole = false;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {Opcode::load, "splat(*inN)", true},
    {Opcode::scalar, "to_V(scalars[N])", true},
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
    {Opcode::select, "A ? B : C"},
});
static_assert(lists_every_opcode(kSpellings));

Type type_of_value(const Loop& loop, int value) {
  return loop.body[static_cast<size_t>(value)].type;
}

/// `half` is ".low", ".high", or empty for the whole value.
std::string spell_value(const Loop& loop, int value, std::string_view half) {
  const bool widened = !half.empty() && type_of_value(loop, value) == Type::boolean;
  return widened ? concat("widen(v", value, ")", half) : concat("v", value, half);
}

std::string spell(const Loop& loop, const Instruction& instruction, std::string_view half) {
  const std::vector<int> arguments = arguments_of(instruction);
  std::string text;
  for (const char letter : kSpellings.at(static_cast<size_t>(instruction.opcode)).pattern) {
    if (letter >= 'A' && letter <= 'C') {
      text += spell_value(loop, arguments[static_cast<size_t>(letter - 'A')], half);
    } else if (letter == 'N') {
      text += std::to_string(instruction.a);
    } else if (letter == 'V') {
      text += name_of(instruction.type);
    } else {
      text += letter;
    }
  }
  return text;
}

bool is_computed_in_halves(const Loop& loop, const Instruction& instruction) {
  return !kSpellings.at(static_cast<size_t>(instruction.opcode)).whole &&
         std::ranges::any_of(arguments_of(instruction),
                             [&](int value) { return type_of_value(loop, value) == Type::f64; });
}

}  // namespace

std::string_view cpp_element_type(Type type) {
  constexpr std::array<std::string_view, 3> kElementTypes{"float", "double", "byte"};
  return kElementTypes.at(static_cast<size_t>(type));
}

std::string cpp_expression(const Loop& loop, const Instruction& instruction) {
  if (!is_computed_in_halves(loop, instruction)) return spell(loop, instruction, "");
  const std::string halves =
      concat(spell(loop, instruction, ".low"), ", ", spell(loop, instruction, ".high"));
  return instruction.type == Type::boolean ? concat("narrow(", halves, ")")
                                           : concat("{", halves, "}");
}

}  // namespace headrace::codegen
