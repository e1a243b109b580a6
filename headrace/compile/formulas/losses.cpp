// Losses' backwards. Cross-entropy reaches kernels in parts, from `split_cross_entropies`.
#include <ATen/core/Reduction.h>

#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

Computed mse_loss_backward(Operands& x) {
  const int64_t count = x.option(3).toInt() == at::Reduction::Mean ? x.type(1).numel() : 1;
  return 2 / static_cast<double>(count) * (x[1] - x[2]) * x[0];
}

}  // namespace

Rules loss_rules() {
  return {
      {"mse_loss_backward", mse_loss_backward},
  };
}

}  // namespace headrace::compile
