// What each pointwise operator computes. To add one, add an entry and a test case.
#pragma once

#include <optional>
#include <string_view>

#include "headrace/compile/expression.h"

namespace headrace::compile {

/// An operator's arguments, by position, as its formula sees them.
class Operands {
 public:
  Operands(const graph::Node& node, Pointwise& code, codegen::Type type)
      : node_(node), code_(code), type_(type) {}

  /// A tensor or a number, in the type that the operator computes in.
  Expression operator[](size_t index) const { return raw(index).to(type_); }
  [[nodiscard]] Expression mask(size_t index) const {
    return raw(index).to(codegen::Type::boolean);
  }
  /// Nothing unless the argument is a number.
  [[nodiscard]] std::optional<double> number(size_t index) const;
  /// Empty unless the argument is a string.
  [[nodiscard]] std::string_view text(size_t index) const;
  [[nodiscard]] bool has(size_t index) const;

 private:
  [[nodiscard]] Expression raw(size_t index) const;

  const graph::Node& node_;
  Pointwise& code_;
  codegen::Type type_;
};

/// Gives nothing for options that it does not cover.
using Formula = std::optional<Expression> (*)(const Operands&);

/// By the name of the out-of-place operator, such as "add". Null if it has none.
Formula find_formula(std::string_view name);

}  // namespace headrace::compile
