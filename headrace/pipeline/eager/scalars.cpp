#include "headrace/pipeline/eager/scalars.h"

#include <algorithm>

#include "headrace/dispatch/modes.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"

namespace headrace::pipeline {
namespace {

const void* memory_of(const at::Tensor& tensor) {
  return dispatch::is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

double number_in(const at::Tensor& tensor) {
  const dispatch::Bypass bypass;
  return tensor.item<double>();
}

}  // namespace

bool computes_plainly(const dispatch::Stack& stack) {
  const dispatch::Unobserved unobserved;
  bool is_plain = !dispatch::is_tracing();
  for (const c10::IValue& argument : stack) {
    if (argument.isDevice() && argument.toDevice().is_meta()) return false;
    graph::for_each_tensor(argument, [&](const at::Tensor& tensor) {
      is_plain =
          is_plain && (!tensor.defined() || (dispatch::is_plain(tensor) && !tensor.is_meta()));
    });
  }
  return is_plain;
}

void ScalarTracker::observe(const graph::Operator& op, graph::Stack& stack,
                            dispatch::Proceed proceed) {
  const auto loss = graph::as_loss_call(op, stack);
  const bool computes = dispatch::has_own_kernel(op) && graph::role_of(op) != graph::Role::metadata;
  const graph::Tensors operands = computes ? graph::operands_of(stack) : graph::Tensors();
  const c10::IValue second = computes && stack.size() > 1 ? stack[1] : c10::IValue();
  proceed();
  if (stack.empty() || !stack[0].isTensor()) return;
  const at::Tensor& result = stack[0].toTensor();
  if (!result.defined() || memory_of(result) == nullptr) return;
  if (computes) note_operator(op, operands, second, result);
  if (loss) note_loss(*loss, result);
}

std::optional<graph::Counted> ScalarTracker::find(const at::Tensor& tensor) const {
  const auto found = entries_.find(memory_of(tensor));
  return found != entries_.end() ? std::optional(found->second.reduced) : std::nullopt;
}

void ScalarTracker::assign(const at::Tensor& tensor, graph::Counted reduced) {
  entries_[memory_of(tensor)] = {.storage = tensor.storage(), .reduced = std::move(reduced)};
}

// A stage's inputs are no leaves.
bool ScalarTracker::is_fixed(const at::Tensor& tensor) const {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  return base.requires_grad() && (base.is_leaf() || fixed_.contains(memory_of(tensor)));
}

void ScalarTracker::note_loss(const graph::LossCall<at::Tensor>& loss, const at::Tensor& result) {
  graph::Counted reduced = graph::declared(loss.kind, find(result));
  if (loss.target) {
    const dispatch::Bypass bypass;
    reduced.count = graph::count_targets(loss).item<double>();
  }
  assign(result, std::move(reduced));
}

void ScalarTracker::note_operator(const graph::Operator& op, const graph::Tensors& operands,
                                  const c10::IValue& second, const at::Tensor& result) {
  std::vector<graph::ReducedOperand<double>> seen;
  seen.reserve(operands.size());
  for (const at::Tensor& operand : operands) {
    const auto entry = entries_.find(memory_of(operand));
    seen.push_back({.elements = operand.numel(),
                    .reduced = entry != entries_.end() ? &entry->second.reduced : nullptr,
                    .is_fixed = is_fixed(operand),
                    .may_hold_means = memory_of(operand) == averaged_});
  }
  const bool follows_weights_alone =
      !seen.empty() && std::ranges::all_of(seen, &graph::ReducedOperand<double>::is_fixed);
  std::optional<graph::Counted> reduced = graph::follow_reduction<double>(
      op, seen, second, result.numel() == 1, [&] { return number_in(operands[1]); });
  if (reduced && !follows_weights_alone) assign(result, std::move(*reduced));
  if (follows_weights_alone) {
    fixed_.insert(memory_of(result));
  } else {
    fixed_.erase(memory_of(result));
  }
  averaged_ = graph::may_average(op) ? memory_of(result) : nullptr;
}

}  // namespace headrace::pipeline
