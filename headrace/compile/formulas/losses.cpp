// Losses' backwards. Cross-entropy's forward is a log-softmax and ATen's pick of one element a row,
// which also checks the targets.
#include <ATen/core/Reduction.h>

#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

using codegen::Opcode;

// Its arguments: gradient, input, target, class weights, reduction, ignored target, total weight.
Computed nll_loss_backward(Operands& x) {
  if (x.has(3) || x.result_type().dim() != 2) return std::nullopt;
  const int64_t reduction = x.option(4).toInt();
  const Expression target = x.raw_over(2, only(0)).to(codegen::Type::i64);
  const Expression ignored = target.number(static_cast<double>(x.option(5).toInt()));
  const Expression gradient = x.over(0, reduction == at::Reduction::None ? only(0) : Dims());
  const Expression share = reduction == at::Reduction::Mean ? gradient / x.over(6, {}) : gradient;
  const Expression counted = target.apply(Opcode::equal, ignored).select(x.constant(0), -share);
  x.loses_alone();
  return x.position(1).apply(Opcode::equal, target).select(counted, x.constant(0));
}

Computed mse_loss_backward(Operands& x) {
  const int64_t count = x.option(3).toInt() == at::Reduction::Mean ? x.type(1).numel() : 1;
  return 2 / static_cast<double>(count) * (x[1] - x[2]) * x[0];
}

}  // namespace

Rules loss_rules() {
  return {
      {"nll_loss_backward", nll_loss_backward},
      {"mse_loss_backward", mse_loss_backward},
  };
}

}  // namespace headrace::compile
