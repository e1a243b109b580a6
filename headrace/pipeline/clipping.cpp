#include "headrace/pipeline/clipping.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "headrace/base/error.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/pipeline/site.h"

namespace headrace::pipeline {
namespace {

at::Tensor values_of(const at::Tensor& gradient) {
  return gradient.is_sparse() ? gradient.coalesce().values() : gradient;
}

at::Tensor joint_norm(std::vector<at::Tensor> norms) {
  if (norms.empty()) return at::zeros({});
  for (at::Tensor& norm : norms) norm = norm.to(norms[0].device());
  return at::linalg_vector_norm(at::stack(norms));
}

at::Tensor norm_over_ranks(const at::Tensor& own, double max_norm, Coordinator& coordinator) {
  std::vector<at::Tensor> norms;
  for (const comm::Message& message :
       coordinator.sync_pipeline({.topic = "clipping",
                                  .facts = {{.subject = "max_norm", .value = concat(max_norm)}},
                                  .to_pipeline = {{.tensors = {own.cpu()}}}})) {
    norms.push_back(message.tensors.at(0));
  }
  return joint_norm(std::move(norms)).to(own.device());
}

}  // namespace

at::Tensor clip_grad_norm(const std::vector<graph::NamedTensor>& parameters, double max_norm,
                          const Site& site) {
  if (std::isnan(max_norm) || max_norm < 0) {
    fail<ArgumentError>("Pipeline.clip_grad_norm: max_norm is ", max_norm,
                        " but must be 0 or more.");
  }
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> norms;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.grad().defined()) continue;
    gradients.push_back(parameter.grad());
    if (site.runs(site.residence.holdings().first_holder(name))) {
      norms.push_back(dispatch::whole_of(at::linalg_vector_norm(values_of(gradients.back()))));
    }
  }
  at::Tensor norm = joint_norm(std::move(norms));
  if (site.coordinator) norm = norm_over_ranks(norm, max_norm, *site.coordinator);
  constexpr double kGuard = 1e-6;  // as in torch.nn.utils.clip_grad_norm_, whose results it matches
  const at::Tensor factor = norm.add(kGuard).reciprocal().mul(max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor.to(gradient.device()));
  return norm;
}

}  // namespace headrace::pipeline
