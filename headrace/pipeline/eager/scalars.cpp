#include "headrace/pipeline/eager/scalars.h"

#include <algorithm>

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
  graph::Counted reduced{.kind = loss.kind,
                         .is_declared = true,
                         .elements = find(result).value_or(graph::Counted()).elements};
  if (loss.target) {
    const dispatch::Bypass bypass;
    reduced.count = graph::count_targets(loss).item<double>();
  }
  assign(result, std::move(reduced));
}

// For a result that is no multiple of one earlier scalar.
graph::Counted ScalarTracker::combine(const graph::Operator& op,
                                      const graph::Tensors& operands) const {
  graph::Counted reduced{.kind = graph::kind_of(op), .elements = operands[0].numel()};
  if (reduced.kind == graph::ReductionKind::sum && memory_of(operands[0]) == averaged_) {
    reduced.kind = graph::ReductionKind::unknown;
  }
  const bool adds = graph::is_one_of(op, {"add", "add_", "sub", "sub_"});
  for (const at::Tensor& operand : operands) {
    const graph::Counted term = find(operand).value_or(graph::Counted());
    reduced.has_fixed_term |= adds && (term.has_fixed_term || is_fixed(operand));
    if (term.count) reduced.mixed_counts.push_back(*term.count);
    std::ranges::copy(term.mixed_counts, std::back_inserter(reduced.mixed_counts));
  }
  // A mean written out, such as (loss * mask).sum() / mask.sum().
  if (graph::is_one_of(op, {"div", "div_"}) && operands.size() == 2 && operands[0].numel() == 1 &&
      operands[1].dim() == 0 && find(operands[1]) && !is_fixed(operands[1])) {
    reduced.mixed_counts.push_back(number_in(operands[1]));
  }
  return reduced;
}

void ScalarTracker::note_operator(const graph::Operator& op, const graph::Tensors& operands,
                                  const c10::IValue& second, const at::Tensor& result) {
  const auto fixed = [this](const at::Tensor& operand) { return is_fixed(operand); };
  const bool follows_weights_alone = !operands.empty() && std::ranges::all_of(operands, fixed);
  const bool is_scalar = result.numel() == 1;
  const auto has_counts = [this](const at::Tensor& operand) {
    const std::optional<graph::Counted> reduced = find(operand);
    return reduced && (reduced->count || !reduced->mixed_counts.empty());
  };
  if (operands.size() == 1 && operands[0].numel() == 1 && graph::scales(op)) {
    if (std::optional<graph::Counted> reduced = find(operands[0])) {
      const std::optional<double> factor = graph::factor_of(op, second);
      if (factor) reduced->scale = reduced->scale.value_or(1) * *factor;
      assign(result, std::move(*reduced));
    }
  } else if (!operands.empty() && (is_scalar || std::ranges::any_of(operands, has_counts))) {
    assign(result, combine(op, operands));
  }
  if (follows_weights_alone) {
    fixed_.insert(memory_of(result));
  } else {
    fixed_.erase(memory_of(result));
  }
  averaged_ = graph::may_average(op) ? memory_of(result) : nullptr;
}

}  // namespace headrace::pipeline
