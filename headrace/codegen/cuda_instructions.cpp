// The table of CUDA expressions, one for each opcode.
#include "headrace/codegen/cuda_instructions.h"

#include <array>

#include "headrace/base/text.h"
#include "headrace/codegen/opcodes.h"
#include "headrace/codegen/source_writer.h"

namespace headrace::codegen {
namespace {

struct CudaSpelling {
  Opcode opcode;
  std::string_view pattern;
};

constexpr auto kCudaSpellings = std::to_array<CudaSpelling>({
    {Opcode::load, "load_one(inN)"},
    {Opcode::scalar, "to_V(__longlong_as_double(a.scalars[N]))"},
    {Opcode::cast, "to_V(A)"},
    {Opcode::neg, "negated(A)"},
    {Opcode::abs, "magnitude(A)"},
    {Opcode::sqrt, "root(A)"},
    {Opcode::exp, "exponential<is_half>(A)"},
    {Opcode::expm1, "expm1(A)"},
    {Opcode::log, "log(A)"},
    {Opcode::log1p, "log1p(A)"},
    {Opcode::sin, "sine(A)"},
    {Opcode::cos, "cosine(A)"},
    {Opcode::tanh, "tanh(A)"},
    {Opcode::erf, "erf(A)"},
    {Opcode::sigmoid, "sigmoid<is_half>(A)"},
    {Opcode::add, "wrapping(A) + wrapping(B)"},
    {Opcode::sub, "wrapping(A) - wrapping(B)"},
    {Opcode::mul, "wrapping(A) * wrapping(B)"},
    {Opcode::div, "quotient(A, B)"},
    {Opcode::maximum, "maximum(A, B)"},
    {Opcode::minimum, "minimum(A, B)"},
    {Opcode::less, "A < B"},
    {Opcode::less_equal, "A <= B"},
    {Opcode::equal, "A == B"},
    {Opcode::not_equal, "A != B"},
    {Opcode::logical_not, "inverted(A)"},
    {Opcode::logical_and, "A & B"},
    {Opcode::logical_or, "A | B"},
    {Opcode::logical_xor, "A ^ B"},
    {Opcode::row_sum, "sum_of<V>()"},
    {Opcode::row_max, "max_of<V>()"},
    {Opcode::select, "A ? B : C"},
});
static_assert(lists_every_opcode(kCudaSpellings));

}  // namespace

std::string_view cuda_element_type(Type type) {
  constexpr auto kElementTypes = std::to_array<std::string_view>({
      "float",
      "double",
      "bool",
      "int",
      "int64",
      "bf16_bits",
      "f16_bits",
      "signed char",
      "unsigned char",
      "short",
  });
  return kElementTypes.at(static_cast<size_t>(type));
}

std::string cuda_expression(const Instruction& instruction) {
  if (instruction.opcode == Opcode::scalar && instruction.type == Type::f32)
    return concat("__uint_as_float((unsigned)a.scalars[", instruction.a, "])");
  return spell(kCudaSpellings.at(static_cast<size_t>(instruction.opcode)).pattern, instruction,
               [](int value) { return concat("v", value); });
}

}  // namespace headrace::codegen
