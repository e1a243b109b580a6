#include "headrace/pipeline/clipping.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "headrace/base/error.h"

namespace headrace::pipeline {
namespace {

at::Tensor values_of(const at::Tensor& gradient) {
  return gradient.is_sparse() ? gradient.coalesce().values() : gradient;
}

}  // namespace

at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  if (std::isnan(max_norm) || max_norm < 0) {
    fail<ArgumentError>("Pipeline.clip_grad_norm: max_norm is ", max_norm,
                        " but must be 0 or more.");
  }
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> norms;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.grad().defined()) continue;
    gradients.push_back(parameter.grad());
    norms.push_back(at::linalg_vector_norm(values_of(gradients.back())).to(gradients[0].device()));
  }
  if (norms.empty()) return at::zeros({});
  at::Tensor norm = at::linalg_vector_norm(at::stack(norms));
  constexpr double kGuard = 1e-6;  // as in torch.nn.utils.clip_grad_norm_, whose results it matches
  const at::Tensor factor = norm.add(kGuard).reciprocal().mul(max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor.to(gradient.device()));
  return norm;
}

}  // namespace headrace::pipeline
