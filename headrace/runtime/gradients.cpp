#include "headrace/runtime/gradients.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/tape.h"

namespace headrace::runtime {
namespace {

void add_to(at::Tensor& sum, const at::Tensor& anywhere) {
  const at::Tensor term = dispatch::bring_to(anywhere, sum.device());
  if (sum.is_sparse() && !term.is_sparse()) {
    sum = term.add(sum);
  } else {
    sum.add_(term);
  }
}

// A shard is shown to each call as a new tensor over the same memory.
GradientBuffers::Map::key_type key_for(const at::Tensor& tensor, int stage) {
  if (!dispatch::is_plain(tensor) || dispatch::is_placeholder(tensor))
    return {tensor.unsafeGetTensorImpl(), 0, stage};
  return {dispatch::memory_of(tensor), tensor.storage_offset(), stage};
}

}  // namespace

Gradients::Gradients(GradientBuffers& buffers)
    : buffers_(buffers),
      spare_(std::exchange(buffers.all, {})),
      keeps_accelerators_(buffers.keeps_accelerators) {}

// Says whether it is new, too.
std::pair<compile::Accumulator*, bool> Gradients::find(const at::Tensor& tensor, int stage,
                                                       int rank) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[tensor.unsafeGetTensorImpl()];
  const auto [place, is_new] = entry.by_stage.try_emplace(stage);
  if (is_new) {
    entry.tensor = tensor;
    entry.rank = rank;
  }
  return {&place->second, is_new};
}

compile::Accumulator* Gradients::accumulator(const at::Tensor& tensor, int stage, int rank,
                                             c10::Device device) {
  const auto [accumulator, is_new] = find(tensor, stage, rank);
  if (!is_new) return accumulator;
  const std::scoped_lock lock(mutex_);
  graph::TensorType type = compile::accumulator_type(graph::TensorType::of(tensor));
  type.device = device;
  const auto offer = offers_.extract(tensor.unsafeGetTensorImpl());
  accumulator->sum = offer && offer.mapped().defined() && offer.mapped().device() == device
                         ? std::move(offer.mapped())
                         : buffer_for(key_for(tensor, stage), type);
  return accumulator;
}

at::Tensor Gradients::buffer_for(const GradientBuffers::Map::key_type& key,
                                 const graph::TensorType& type) {
  at::Tensor buffer = std::move(spare_[key]);
  if (!buffer.defined() || !dispatch::is_sole_owner(buffer) ||
      graph::TensorType::of(buffer) != type ||
      std::cmp_less(buffer.storage().nbytes(), type.extent_bytes())) {
    buffer = dispatch::allocate(type);
  }
  if (type.device.is_cpu() || keeps_accelerators_) buffers_.all[key] = buffer;
  return buffer;
}

at::Tensor Gradients::bucket_buffer(const at::Tensor& first, const graph::TensorType& type) {
  return buffer_for(key_for(first, kNoStage - 1), type);
}

void Gradients::offer(const at::Tensor& tensor, at::Tensor memory) {
  const std::scoped_lock lock(mutex_);
  offers_[tensor.unsafeGetTensorImpl()] = std::move(memory);
}

void Gradients::add(const at::Tensor& tensor, int stage, int rank, const at::Tensor& term) {
  const c10::NoGradGuard no_grad;
  const dispatch::Unobserved unobserved;
  const bool is_plain = dispatch::is_plain(tensor) && dispatch::is_plain(term);
  compile::Accumulator& into = is_plain ? *accumulator(tensor, stage, rank, term.device())
                                        : *find(tensor, stage, rank).first;
  if (std::exchange(into.is_empty, false)) {
    into.sum = is_plain ? into.sum.copy_(term) : term.clone();
  } else {
    add_to(into.sum, term);
  }
}

at::Tensor Gradients::Entry::sum_on(c10::Device device) {
  at::Tensor sum = dispatch::bring_to(by_stage.begin()->second.sum, device);
  for (auto other = std::next(by_stage.begin()); other != by_stage.end(); ++other) {
    add_to(sum, other->second.sum);
  }
  return sum;
}

at::Tensor Gradients::Entry::total(double factor, bool copies) {
  const at::Tensor sum = sum_on(tensor.device());
  if (factor != 1) sum.mul_(factor);
  // A tensor of its own, so that `is_sole_owner` shows when the caller has let go of it.
  const at::Tensor own = dispatch::is_plain(sum)
                             ? dispatch::view_of(sum, graph::TensorType::of(sum).at_offset(0))
                             : sum;
  return own.to(tensor.grad_dtype().value_or(tensor.scalar_type()), /*non_blocking=*/false,
                /*copy=*/copies && !own.is_cpu());
}

bool Gradients::carry_to_leaves() {
  graph::Tensors tensors;
  graph::Tensors gradients;
  for (auto& [identity, entry] : entries_) {
    if (entry.tensor.is_leaf()) continue;
    tensors.push_back(entry.tensor);
    gradients.push_back(entry.total(1, keeps_accelerators_));
  }
  dispatch::Tape tape(tensors, {});
  tape.retain_graph(true);
  tape.backward(gradients, [&](const at::Tensor& leaf, const at::Tensor& term) {
    add(leaf, kNoStage, 0, term);
  });
  return !tensors.empty();
}

at::Tensor Gradients::take(const at::Tensor& tensor) {
  auto entry = entries_.extract(tensor.unsafeGetTensorImpl());
  return entry ? entry.mapped().total(1, keeps_accelerators_) : at::Tensor();
}

graph::Tensors Gradients::tensors() const {
  graph::Tensors all;
  all.reserve(entries_.size());
  for (const auto& [identity, entry] : entries_) all.push_back(entry.tensor);
  return all;
}

at::Tensor Gradients::take_sum(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  const dispatch::Unobserved unobserved;
  auto entry = entries_.extract(tensor.unsafeGetTensorImpl());
  if (!entry) return {};
  return entry.mapped().sum_on(entry.mapped().by_stage.begin()->second.sum.device());
}

at::Tensor Gradients::take_dense_sum(const at::Tensor& tensor) {
  at::Tensor sum = take_sum(tensor);
  if (!sum.defined() || (dispatch::is_plain(sum) &&
                         compile::accumulator_type(graph::TensorType::of(tensor)).describes(sum))) {
    return sum;
  }
  give_sum(tensor, std::move(sum));
  return {};
}

void Gradients::give_sum(const at::Tensor& tensor, at::Tensor sum) {
  compile::Accumulator& into = *find(tensor, kNoStage, 0).first;
  if (std::exchange(into.is_empty, false)) {
    into.sum = std::move(sum);
  } else {
    add_to(into.sum, sum);
  }
}

void Gradients::commit(c10::function_ref<void(const comm::ThreadGroup::Job&)> on_ranks,
                       double factor) {
  // These go first, since the caller's own graph and hooks may throw.
  graph::Tensors tensors;
  graph::Tensors gradients;
  for (auto& [identity, entry] : entries_) {
    const at::Tensor& tensor = entry.tensor;
    if (dispatch::needs_autograd(tensor) ||
        (tensor.grad().defined() && !dispatch::is_plain(tensor.grad()))) {
      gradients.push_back(entry.total(factor, keeps_accelerators_));
      tensors.push_back(tensor);
    }
  }
  for (const at::Tensor& tensor : tensors) entries_.erase(tensor.unsafeGetTensorImpl());
  if (!tensors.empty()) dispatch::backpropagate(tensors, gradients);
  on_ranks([&](comm::Transport& self) {
    const c10::NoGradGuard no_grad;
    for (auto& [identity, entry] : entries_) {
      if (entry.rank % self.ranks() != self.rank()) continue;
      at::Tensor& gradient = entry.tensor.mutable_grad();
      if (gradient.defined()) {
        gradient.add_(entry.total(factor, /*copies=*/false));
      } else {
        gradient = entry.total(factor, keeps_accelerators_);
      }
      entry.by_stage.clear();  // or a half-precision model's gradients would all exist twice
    }
  });
}

}  // namespace headrace::runtime
