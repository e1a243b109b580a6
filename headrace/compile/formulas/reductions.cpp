// Sums, extremes and moments, and softmax with its relatives.
#include <algorithm>
#include <limits>

#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

using codegen::Opcode;

// The second argument names the dimensions. Any but a list or a number, and an empty list, mean
// all.
void span_reduction(Operands& x) {
  const graph::TensorType& type = x.type(0);
  Dims dims;
  if (x.has(1) && x.option(1).isList()) {
    for (const c10::IValue& dim : x.option(1).toListRef()) {
      if (dim.isInt()) {
        dims |= only(dim_in(type, dim));
      } else {
        x.refuse();
      }
    }
  }
  x.span(type, dims.any() ? dims : ~dims);
  if (!x.keeps_precision()) x.refuse();
}

double reduced_count(const Operands& x) {
  const int64_t count = x.type(0).numel() / x.result_type().numel();
  return static_cast<double>(count);
}

template <bool Averages>
Computed sum(Operands& x) {
  span_reduction(x);
  x.loses_alone();
  if (reduced_count(x) == 1) return x[0];
  if (x.has_dense_rows()) return Averages ? x[0].row_mean() : x[0].row_sum();
  x.give_column_sum(0, x[0], x.kept(), Averages ? reduced_count(x) : 1);
  return std::nullopt;
}

template <bool Least>
Computed extreme(Operands& x) {
  span_reduction(x);
  x.loses_alone();
  return Least ? -(-x[0]).row_max() : x[0].row_max();
}

Computed variance(Operands& x) {
  if (x.has(1) && !x.option(1).isList()) return std::nullopt;
  if (x.has(2) && x.option(2).isBool()) return std::nullopt;
  span_reduction(x);
  const Expression centred = x[0] - x[0].row_mean();
  const double freedom = std::max(reduced_count(x) - x.number(2).value_or(1), 0.0);
  return (centred * centred).row_sum() / x.constant(freedom);
}

Computed logsumexp(Operands& x) {
  span_reduction(x);
  const Expression most = x[0].row_max();
  const Expression infinity = x.constant(std::numeric_limits<double>::infinity());
  const Expression shift = (most.apply(Opcode::abs) < infinity).select(most, x.constant(0));
  return (x[0] - shift).apply(Opcode::exp).row_sum().apply(Opcode::log) + shift;
}

// The first argument, once rows run along the dimension that argument `dim` names.
Expression along(Operands& x, size_t dim) {
  if (!x.option(dim).isInt()) x.refuse();
  x.span(x.result_type(), x.option(dim).isInt() ? only(dim_in(x.type(0), x.option(dim))) : Dims());
  return x[0];
}

Expression softmax(Operands& x) {
  const Expression v = along(x, 1);
  const Expression e = (v - v.row_max()).apply(Opcode::exp);
  return e * (1 / e.row_sum());
}

// Attention's, which gives zeros for a row that is wholly masked.
Computed safe_softmax(Operands& x) {
  const Expression most = along(x, 1).row_max();
  const Expression infinity = x.constant(std::numeric_limits<double>::infinity());
  if (!x.keeps_precision()) x.refuse();
  return most.apply(Opcode::equal, -infinity).select(x.constant(0), softmax(x));
}

Computed log_softmax(Operands& x) {
  const Expression v = along(x, 1);
  const Expression shifted = v - v.row_max();
  return shifted - shifted.apply(Opcode::exp).row_sum().apply(Opcode::log);
}

Computed softmax_backward(Operands& x) {
  const Expression gradient = along(x, 2);
  return x[1] * (gradient - (gradient * x[1]).row_sum());
}

Computed log_softmax_backward(Operands& x) {
  const Expression gradient = along(x, 2);
  return gradient - x[1].apply(Opcode::exp) * gradient.row_sum();
}

}  // namespace

Rules reduction_rules() {
  return {
      {"sum", sum<false>},
      {"mean", sum<true>},
      {"amax", extreme<false>},
      {"amin", extreme<true>},
      {"var", variance},
      {"logsumexp", logsumexp},
      {"_softmax", [](Operands& x) -> Computed { return softmax(x); }},
      {"_safe_softmax", safe_softmax},
      {"_log_softmax", log_softmax},
      {"_softmax_backward_data", softmax_backward},
      {"_log_softmax_backward_data", log_softmax_backward},
  };
}

}  // namespace headrace::compile
