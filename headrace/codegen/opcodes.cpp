// The table of opcode signatures, and the check of a loop against it.
#include "headrace/codegen/opcodes.h"

#include <array>
#include <string>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::codegen {
namespace {

/// A type is written as a letter: b for boolean, f for floating-point, t or u for anything. Within
/// one instruction a letter stands for one type.
struct Signature {
  Opcode opcode;
  std::string_view name;
  std::string_view arguments;
  char result;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {Opcode::load, "load", "", 't'},
    {Opcode::scalar, "scalar", "", 't'},
    {Opcode::cast, "cast", "u", 't'},
    {Opcode::neg, "neg", "f", 'f'},
    {Opcode::abs, "abs", "f", 'f'},
    {Opcode::sqrt, "sqrt", "f", 'f'},
    {Opcode::exp, "exp", "f", 'f'},
    {Opcode::expm1, "expm1", "f", 'f'},
    {Opcode::log, "log", "f", 'f'},
    {Opcode::log1p, "log1p", "f", 'f'},
    {Opcode::sin, "sin", "f", 'f'},
    {Opcode::cos, "cos", "f", 'f'},
    {Opcode::tanh, "tanh", "f", 'f'},
    {Opcode::erf, "erf", "f", 'f'},
    {Opcode::sigmoid, "sigmoid", "f", 'f'},
    {Opcode::add, "add", "ff", 'f'},
    {Opcode::sub, "sub", "ff", 'f'},
    {Opcode::mul, "mul", "ff", 'f'},
    {Opcode::div, "div", "ff", 'f'},
    {Opcode::maximum, "maximum", "ff", 'f'},
    {Opcode::minimum, "minimum", "ff", 'f'},
    {Opcode::less, "less", "ff", 'b'},
    {Opcode::less_equal, "less_equal", "ff", 'b'},
    {Opcode::equal, "equal", "ff", 'b'},
    {Opcode::not_equal, "not_equal", "ff", 'b'},
    {Opcode::logical_not, "logical_not", "b", 'b'},
    {Opcode::logical_and, "logical_and", "bb", 'b'},
    {Opcode::logical_or, "logical_or", "bb", 'b'},
    {Opcode::select, "select", "btt", 't'},
});
static_assert(lists_every_opcode(kSignatures));

const Signature& signature_of(Opcode opcode) { return kSignatures.at(static_cast<size_t>(opcode)); }

bool is_index(int index, size_t count) { return index >= 0 && std::cmp_less(index, count); }

/// `types` holds the arguments' and then the result's.
bool fits(const Signature& signature, const std::vector<Type>& types) {
  const std::string letters = std::string(signature.arguments) + signature.result;
  for (size_t i = 0; i < letters.size(); ++i) {
    const char excluded = types[i] == Type::boolean ? 'f' : 'b';
    if (letters[i] == excluded || types[i] != types[letters.find(letters[i])]) return false;
  }
  return true;
}

template <class... Parts>
[[noreturn]] void reject(const Loop& loop, size_t position, const Parts&... parts) {
  fail<ArgumentError>("load_kernels: instruction ", position, " (",
                      name_of(loop.body[position].opcode), ") ", parts...);
}

void verify_source(const Loop& loop, size_t position) {
  const Instruction& instruction = loop.body[position];
  if (instruction.opcode == Opcode::scalar && instruction.a < 0) {
    reject(loop, position, "reads scalar ", instruction.a, ", but they are counted from 0.");
  }
  if (instruction.opcode != Opcode::load) return;
  if (!is_index(instruction.a, loop.inputs.size())) {
    reject(loop, position, "reads input ", instruction.a, ", but the loop has ",
           counted(loop.inputs.size(), "input"), ".");
  }
  const Type stored = loop.inputs[static_cast<size_t>(instruction.a)].type;
  if (stored != instruction.type) {
    reject(loop, position, "is ", name_of(instruction.type), ", but input ", instruction.a, " is ",
           name_of(stored), ". Load it as that, then cast it.");
  }
}

void verify_arguments(const Loop& loop, size_t position) {
  const Instruction& instruction = loop.body[position];
  std::vector<Type> types;
  std::vector<std::string_view> names;
  for (const int argument : arguments_of(instruction)) {
    if (!is_index(argument, position)) {
      reject(loop, position, "reads instruction ", argument, ", which does not come before it.");
    }
    types.push_back(loop.body[static_cast<size_t>(argument)].type);
    names.push_back(name_of(types.back()));
  }
  types.push_back(instruction.type);
  if (!fits(signature_of(instruction.opcode), types)) {
    reject(loop, position, "cannot make ", name_of(instruction.type), " from (", join(names),
           "). Insert a cast.");
  }
}

}  // namespace

std::string_view name_of(Opcode opcode) { return signature_of(opcode).name; }

std::string_view name_of(Type type) {
  constexpr std::array<std::string_view, 3> kNames{"f32", "f64", "boolean"};
  return kNames.at(static_cast<size_t>(type));
}

std::vector<int> arguments_of(const Instruction& instruction) {
  std::vector<int> arguments{instruction.a, instruction.b, instruction.c};
  arguments.resize(signature_of(instruction.opcode).arguments.size());
  return arguments;
}

void verify(const Loop& loop) {
  if (loop.depth < 1) {
    fail<ArgumentError>("load_kernels: a loop has depth ", loop.depth,
                        ". For a single element, use depth 1 and size 1.");
  }
  for (size_t position = 0; position < loop.body.size(); ++position) {
    verify_source(loop, position);
    verify_arguments(loop, position);
  }
  for (const int output : loop.outputs) {
    if (!is_index(output, loop.body.size())) {
      fail<ArgumentError>("load_kernels: an output is instruction ", output, ", but the loop has ",
                          counted(loop.body.size(), "instruction"), ".");
    }
  }
}

}  // namespace headrace::codegen
