#include "headrace/codegen/loop.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::codegen {

// The table of opcode signatures, and the check of a loop against it.

namespace {

/// A type is written as a letter: b for boolean, f for f32 or f64, n for those or i32 or i64, l for
/// boolean, i32 or i64, and t or u for anything. Within one instruction a letter is one type.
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
    {Opcode::neg, "neg", "n", 'n'},
    {Opcode::abs, "abs", "n", 'n'},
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
    {Opcode::add, "add", "nn", 'n'},
    {Opcode::sub, "sub", "nn", 'n'},
    {Opcode::mul, "mul", "nn", 'n'},
    {Opcode::div, "div", "ff", 'f'},
    {Opcode::maximum, "maximum", "nn", 'n'},
    {Opcode::minimum, "minimum", "nn", 'n'},
    {Opcode::less, "less", "nn", 'b'},
    {Opcode::less_equal, "less_equal", "nn", 'b'},
    {Opcode::equal, "equal", "nn", 'b'},
    {Opcode::not_equal, "not_equal", "nn", 'b'},
    {Opcode::logical_not, "logical_not", "l", 'l'},
    {Opcode::logical_and, "logical_and", "ll", 'l'},
    {Opcode::logical_or, "logical_or", "ll", 'l'},
    {Opcode::logical_xor, "logical_xor", "ll", 'l'},
    {Opcode::row_sum, "row_sum", "f", 'f'},
    {Opcode::row_max, "row_max", "f", 'f'},
    {Opcode::select, "select", "btt", 't'},
});
static_assert(lists_every_opcode(kSignatures));

struct TypeFacts {
  std::string_view name;
  std::int64_t bytes;
  Type widened;
  std::string_view letters;  // those of a signature that may stand for it
};

constexpr auto kTypeFacts = std::to_array<TypeFacts>({
    {"f32", 4, Type::f32, "tufn"},
    {"f64", 8, Type::f64, "tufn"},
    {"boolean", 1, Type::boolean, "tubl"},
    {"i32", 4, Type::i32, "tunl"},
    {"i64", 8, Type::i64, "tunl"},
    {"bf16", 2, Type::f32, "tu"},
    {"f16", 2, Type::f32, "tu"},
    {"i8", 1, Type::i32, "tu"},
    {"u8", 1, Type::i32, "tu"},
    {"i16", 2, Type::i32, "tu"},
});

const TypeFacts& facts_of(Type type) { return kTypeFacts.at(static_cast<size_t>(type)); }

const Signature& signature_of(Opcode opcode) { return kSignatures.at(static_cast<size_t>(opcode)); }

bool is_index(int index, size_t count) { return index >= 0 && std::cmp_less(index, count); }

/// `types` holds the arguments' and then the result's.
bool fits(const Signature& signature, const std::vector<Type>& types) {
  const std::string letters = std::string(signature.arguments) + signature.result;
  for (size_t i = 0; i < letters.size(); ++i) {
    const bool allowed = facts_of(types[i]).letters.find(letters[i]) != std::string_view::npos;
    if (!allowed || types[i] != types[letters.find(letters[i])]) return false;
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

void verify_output(const Loop& loop, const Output& output) {
  if (!is_index(output.value, loop.body.size())) {
    fail<ArgumentError>("load_kernels: an output is instruction ", output.value,
                        ", but the loop has ", counted(loop.body.size(), "instruction"), ".");
  }
  const auto position = static_cast<size_t>(output.value);
  if (output.access == Access::repeated) reject(loop, position, "is stored as repeated.");
  const Type type = loop.body[position].type;
  if (output.accumulates &&
      (output.access != Access::contiguous || (type != Type::f32 && type != Type::f64))) {
    reject(loop, position, "is accumulated, so it must be f32 or f64, and contiguous.");
  }
}

}  // namespace

std::string_view name_of(Opcode opcode) { return signature_of(opcode).name; }

std::string_view name_of(Type type) { return facts_of(type).name; }

Type widened(Type type) { return facts_of(type).widened; }

std::int64_t bytes_of(Type type) { return facts_of(type).bytes; }

bool is_floating(Type type) { return widened(type) == Type::f32 || type == Type::f64; }

bool is_costly(Opcode opcode) { return opcode >= Opcode::exp && opcode <= Opcode::sigmoid; }

bool is_reduction(Opcode opcode) { return opcode == Opcode::row_sum || opcode == Opcode::row_max; }

bool reduces_rows(std::span<const Instruction> body) {
  return std::ranges::any_of(body, is_reduction, &Instruction::opcode);
}

bool sums_columns(const Loop& loop) {
  return std::ranges::any_of(loop.outputs, &Output::accumulates);
}

bool is_well_typed(std::span<const Instruction> body) {
  std::vector<Type> types;
  return std::ranges::all_of(body, [&](const Instruction& instruction) {
    types.clear();
    for (const int argument : arguments_of(instruction)) {
      types.push_back(body[static_cast<size_t>(argument)].type);
    }
    types.push_back(instruction.type);
    return fits(signature_of(instruction.opcode), types);
  });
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
  if (loop.row_depth < 1 || loop.row_depth > (reduces_rows(loop.body) ? loop.depth : 1)) {
    fail<ArgumentError>("load_kernels: a loop of depth ", loop.depth, " has rows of depth ",
                        loop.row_depth, ". Use 1, or up to its own depth if it reduces them.");
  }
  for (size_t position = 0; position < loop.body.size(); ++position) {
    verify_source(loop, position);
    verify_arguments(loop, position);
  }
  for (const Output& output : loop.outputs) verify_output(loop, output);
}

}  // namespace headrace::codegen
