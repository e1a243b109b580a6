// What the emitters share: indented lines, names for operands, and patterns for instructions.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/codegen/loop.h"

namespace headrace::codegen {

class SourceWriter {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * indent_, ' ').append(concat(parts..., '\n'));
  }

  template <class... Parts>
  void open(const Parts&... parts) {
    line(parts...);
    ++indent_;
  }

  void close(std::string_view end = "}") {
    --indent_;
    line(end);
  }

  void reopen(std::string_view between) {
    close(between);
    ++indent_;
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  size_t indent_ = 1;
};

struct NamedOperand {
  std::string name;
  int index = 0;  // in the launch's data
  Type type = Type::f32;
  Access access = Access::contiguous;
  bool is_input = false;
  bool is_iota = false;
  bool accumulates = false;

  [[nodiscard]] std::string stride(int depth, int loop) const {
    return concat("strides[", (index * depth) + loop, "]");
  }

  /// What the loops [from, to), whose indices are `i0`, `i1`..., add to its address.
  [[nodiscard]] std::string offset(int depth, int from, int to) const {
    std::string terms;
    for (int d = from; d < to; ++d) terms += concat(" + i", d, " * ", stride(depth, d));
    return terms;
  }
};

/// Fills in a pattern, where A, B and C stand for the arguments, N for the number `a`, and V for
/// the result's type.
template <class SpellValue>
std::string spell(std::string_view pattern, const Instruction& instruction,
                  SpellValue spell_value) {
  const std::vector<int> arguments = arguments_of(instruction);
  std::string text;
  for (const char letter : pattern) {
    if (letter >= 'A' && letter <= 'C') {
      text += spell_value(arguments[static_cast<size_t>(letter - 'A')]);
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

/// The inputs `in0`, `in1`... and then the outputs `out0`, `out1`...
inline std::vector<NamedOperand> named_operands(const Loop& loop) {
  std::vector<NamedOperand> operands;
  for (const auto& [type, access, is_iota] : loop.inputs) {
    const auto index = static_cast<int>(operands.size());
    operands.push_back({concat("in", index), index, type, access, true, is_iota});
  }
  for (const auto& [value, access, accumulates] : loop.outputs) {
    operands.push_back({.name = concat("out", operands.size() - loop.inputs.size()),
                        .index = static_cast<int>(operands.size()),
                        .type = loop.body[static_cast<size_t>(value)].type,
                        .access = access,
                        .accumulates = accumulates});
  }
  return operands;
}

}  // namespace headrace::codegen
