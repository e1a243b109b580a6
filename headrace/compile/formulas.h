// The operators that generated kernels can compute, and the small language in which they say how.
#pragma once

#include <bitset>
#include <optional>
#include <vector>

#include "headrace/codegen/loop.h"
#include "headrace/graph/graph.h"

namespace headrace::compile {

// A small language in which the tables of operators say what each one computes.

/// A set of a formula's dimensions. Operators with more are left to ATen.
using Dims = std::bitset<32>;

/// In place of a value: the int32 numbers 0, 1, 2...
inline constexpr graph::ValueId kPositions = -2;

/// An index map: where a buffer is read or written at each point of a space, in elements.
struct Walk {
  graph::ValueId value = graph::kBlank;
  int64_t offset = 0;
  c10::DimVector strides;

  bool operator==(const Walk&) const = default;
};

/// A number that a kernel is given at its launch.
struct Scalar {
  double constant = 0;
  graph::ValueId value = graph::kBlank;  // in place of that, a source that `is_number`
};

/// One operator as straight-line code, run at each point of a space.
struct Formula {
  struct Result {
    Walk walk;  // reaches all of a value; its stride is 0 where the result does not vary
    std::vector<int> pieces;  // the instruction that gives it, between each two `bounds`
    /// The instruction gives terms, which are summed wherever the stride is 0 and then divided.
    bool sums_columns = false;
    double divisor = 1;
  };

  c10::DimVector sizes;
  c10::DimVector order;   // dense strides that visit the space in the order of its memory
  Dims reduced;           // those that make a row, if the body reduces any
  int64_t joined = 0;     // the dimension along which a result is made of pieces
  c10::DimVector bounds;  // where each piece but the last ends
  std::vector<Walk> inputs;
  std::vector<Scalar> scalars;
  std::vector<codegen::Instruction> body;
  std::vector<Result> results;
  /// False if ATen's kernel is as good as one that holds nothing but this operator.
  bool wins_alone = true;

  [[nodiscard]] int64_t points() const { return c10::multiply_integers(sizes); }
};

/// The result of one of a `Formula`'s instructions. Operations on it append more.
class Expression {
 public:
  Expression(Formula& code, codegen::Instruction instruction);

  static Expression load(Formula& code, Walk walk, codegen::Type type);
  static Expression scalar(Formula& code, Scalar value, codegen::Type type);

  [[nodiscard]] codegen::Type type() const { return code_->body[index_].type; }
  [[nodiscard]] int index() const { return index_; }
  /// A number of the same type.
  [[nodiscard]] Expression number(double value) const {
    return scalar(*code_, {.constant = value}, type());
  }
  [[nodiscard]] Expression to(codegen::Type type) const;
  [[nodiscard]] Expression apply(codegen::Opcode opcode) const;
  [[nodiscard]] Expression apply(codegen::Opcode opcode, Expression other) const;
  /// Of a boolean.
  [[nodiscard]] Expression select(Expression if_true, Expression if_false) const;
  [[nodiscard]] Expression row_sum() const { return apply(codegen::Opcode::row_sum); }
  [[nodiscard]] Expression row_max() const { return apply(codegen::Opcode::row_max); }
  [[nodiscard]] Expression row_mean() const;

 private:
  Formula* code_;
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

// The operators that generated kernels can compute.

/// Nothing if the operator, its dtypes, its device or its options leave it to ATen.
std::optional<Formula> formula_of(const graph::Graph& graph, const graph::Node& node);

}  // namespace headrace::compile
