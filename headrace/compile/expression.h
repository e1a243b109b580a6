// A small language in which the table of pointwise operators says what each one computes.
#pragma once

#include <vector>

#include "headrace/codegen/loop.h"
#include "headrace/graph/graph.h"

namespace headrace::compile {

/// One operator as straight-line code.
struct Pointwise {
  graph::Ref output;  // dense, and all of its value
  std::vector<graph::Ref> inputs;
  std::vector<double> scalars;
  std::vector<codegen::Instruction> body;
  int result = 0;  // in the body
};

/// The result of one of a `Pointwise`'s instructions. Operations on it append more.
class Expression {
 public:
  Expression(Pointwise& code, codegen::Instruction instruction);

  static Expression load(Pointwise& code, const graph::Ref& ref, codegen::Type type);
  static Expression scalar(Pointwise& code, double value, codegen::Type type);

  [[nodiscard]] codegen::Type type() const { return code_->body[index_].type; }
  [[nodiscard]] int index() const { return index_; }
  /// A number of the same type.
  [[nodiscard]] Expression number(double value) const { return scalar(*code_, value, type()); }
  [[nodiscard]] Expression to(codegen::Type type) const;
  [[nodiscard]] Expression apply(codegen::Opcode opcode) const;
  [[nodiscard]] Expression apply(codegen::Opcode opcode, Expression other) const;
  /// Of a boolean.
  [[nodiscard]] Expression select(Expression if_true, Expression if_false) const;

 private:
  Pointwise* code_;
  int index_;
};

inline Expression operator-(Expression a) { return a.apply(codegen::Opcode::neg); }
inline Expression operator+(Expression a, Expression b) { return a.apply(codegen::Opcode::add, b); }
inline Expression operator-(Expression a, Expression b) { return a.apply(codegen::Opcode::sub, b); }
inline Expression operator*(Expression a, Expression b) { return a.apply(codegen::Opcode::mul, b); }
inline Expression operator/(Expression a, Expression b) { return a.apply(codegen::Opcode::div, b); }
inline Expression operator<(Expression a, Expression b) {
  return a.apply(codegen::Opcode::less, b);
}
inline Expression operator<=(Expression a, Expression b) {
  return a.apply(codegen::Opcode::less_equal, b);
}
inline Expression operator+(double a, Expression b) { return b.number(a) + b; }
inline Expression operator-(double a, Expression b) { return b.number(a) - b; }
inline Expression operator*(double a, Expression b) { return b.number(a) * b; }
inline Expression operator/(double a, Expression b) { return b.number(a) / b; }

}  // namespace headrace::compile
