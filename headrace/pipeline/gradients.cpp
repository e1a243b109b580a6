#include "headrace/pipeline/gradients.h"

#include <c10/core/GradMode.h>

#include "headrace/dispatch/autograd.h"

namespace headrace::pipeline {

Gradients::Gradients(GradientBuffers& buffers)
    : buffers_(buffers), spare_(std::exchange(buffers, {})) {}

compile::Accumulator* Gradients::accumulator(const at::Tensor& tensor, int stage, int rank) {
  const void* identity = tensor.unsafeGetTensorImpl();
  Entry& entry = entries_[identity];
  const auto [place, is_new] = entry.by_stage.try_emplace(stage);
  at::Tensor& sum = place->second.sum;
  if (is_new) {
    entry.tensor = tensor;
    entry.rank = rank;
    const graph::TensorType type = compile::accumulator_type(graph::TensorType::of(tensor));
    sum = std::move(spare_[{identity, stage}]);
    if (!sum.defined() || !dispatch::is_sole_owner(sum) || graph::TensorType::of(sum) != type ||
        std::cmp_less(sum.storage().nbytes(), type.extent_bytes())) {
      sum = dispatch::allocate(type);
    }
    buffers_[{identity, stage}] = sum;
  }
  return &place->second;
}

at::Tensor Gradients::Entry::total(double factor) {
  const at::Tensor& sum = by_stage.begin()->second.sum;
  for (auto other = std::next(by_stage.begin()); other != by_stage.end(); ++other) {
    sum.add_(other->second.sum);
  }
  if (factor != 1) sum.mul_(factor);
  return dispatch::view_of(sum, graph::TensorType::of(sum)).to(tensor.scalar_type());
}

at::Tensor Gradients::take(const at::Tensor& tensor) {
  auto entry = entries_.extract(tensor.unsafeGetTensorImpl());
  return entry ? entry.mapped().total(1) : at::Tensor();
}

void Gradients::commit(comm::ThreadGroup& ranks, double factor) {
  // These go first, since the caller's own graph and hooks may throw.
  graph::Tensors tensors;
  graph::Tensors gradients;
  for (auto& [identity, entry] : entries_) {
    const at::Tensor& tensor = entry.tensor;
    if (dispatch::needs_autograd(tensor) ||
        (tensor.grad().defined() && !dispatch::is_plain(tensor.grad()))) {
      gradients.push_back(entry.total(factor));
      tensors.push_back(tensor);
    }
  }
  for (const at::Tensor& tensor : tensors) entries_.erase(tensor.unsafeGetTensorImpl());
  if (!tensors.empty()) dispatch::backpropagate(tensors, gradients);
  ranks.run([&](comm::Transport& self) {
    const c10::NoGradGuard no_grad;
    for (auto& [identity, entry] : entries_) {
      if (entry.rank != self.rank()) continue;
      at::Tensor& gradient = entry.tensor.mutable_grad();
      if (gradient.defined()) {
        gradient.add_(entry.total(factor));
      } else {
        gradient = entry.total(factor);
      }
    }
  });
}

}  // namespace headrace::pipeline
