#include "headrace/pipeline/local/loss.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <cmath>

#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"
#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {
namespace {

using graph::is_one_of;

using dispatch::memory_of;

// Of one of PyTorch's losses.
std::optional<Reduced> declared_by(const graph::Operator& op, const graph::Stack& arguments) {
  const auto named = [&](std::string_view name) {
    const std::optional<int> index = op.schema().argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  };
  const c10::IValue reduction = named("reduction");
  if (!reduction.isInt() || reduction.toInt() == at::Reduction::None) return std::nullopt;
  Reduced reduced{.is_sum = reduction.toInt() == at::Reduction::Sum};
  if (reduced.is_sum || !dispatch::is_aten(op) || named("ignore_index").isNone() ||
      named("target").toTensor().is_floating_point()) {
    return reduced;
  }
  const dispatch::Bypass bypass;
  const at::Tensor target = named("target").toTensor();
  at::Tensor counts = target.ne(named("ignore_index").toInt());
  for (const at::Tensor& weights : graph::operands_of({named("weight")}))
    counts = weights.take(target.mul(counts).to(c10::kLong)).mul(counts);
  reduced.count = counts.sum().item<double>();
  return reduced;
}

bool is_multiple(double number, int64_t rows) {
  const double times = std::abs(number) / static_cast<double>(rows);
  return times > 0.5 && std::abs(times - std::round(times)) < 1e-6 * times;
}

}  // namespace

std::optional<Reduced> ReductionTracker::follow(const graph::Operator& op,
                                                const graph::Stack& arguments) const {
  const graph::Tensors operands = graph::operands_of(arguments);
  if (operands.empty()) return std::nullopt;
  if (operands[0].numel() != 1) {
    return Reduced{.is_sum = is_one_of(op, {"sum"}) && memory_of(operands[0]) != averaged_ &&
                             is_multiple(static_cast<double>(operands[0].numel()), rows_)};
  }
  std::vector<Reduced> terms;
  for (const at::Tensor& operand : operands) {
    if (const std::optional<Reduced> term = find(operand)) terms.push_back(*term);
  }
  if (terms.empty()) return std::nullopt;
  if (is_one_of(op, {"add", "add_", "sub", "sub_", "rsub"}))
    return terms.size() == 1 ? terms[0]
                             : Reduced{.is_sum = std::ranges::all_of(terms, &Reduced::is_sum)};
  const bool divides = is_one_of(op, {"div", "div_"});
  if (terms.size() > 1 || (divides && !find(operands[0])) ||
      !(divides || is_one_of(op, {"neg", "sum", "mean", "clone", "_to_copy", "stack", "cat", "mul",
                                  "mul_"}))) {
    return Reduced();
  }
  if (operands.size() == 1 && (divides || is_one_of(op, {"mul", "mul_"}))) {
    const dispatch::Bypass bypass;
    const c10::IValue& number = arguments[1];
    const double factor =
        (number.isTensor() ? number.toTensor().item() : number.toScalar()).toDouble();
    if (is_multiple(divides == terms[0].is_sum ? factor : 1 / factor, rows_))
      terms[0].is_sum = !terms[0].is_sum;
  }
  return terms[0];
}

void ReductionTracker::observe(const graph::Operator& op, graph::Stack& stack,
                               dispatch::Proceed proceed) {
  const bool computes = dispatch::has_own_kernel(op) && graph::role_of(op) != graph::Role::metadata;
  const graph::Stack arguments(stack.begin(), stack.end());  // which the call replaces
  proceed();
  if (stack.empty() || !stack[0].isTensor()) return;
  const at::Tensor& result = stack[0].toTensor();
  if (!result.defined() || !dispatch::is_plain(result)) return;
  std::optional<Reduced> reduced = declared_by(op, arguments);
  if (!reduced && computes && result.numel() == 1) reduced = follow(op, arguments);
  if (reduced) entries_[memory_of(result)] = {.storage = result.storage(), .reduced = *reduced};
  if (computes) averaged_ = is_one_of(op, {"mean", "div"}) ? memory_of(result) : nullptr;
}

std::optional<Reduced> ReductionTracker::find(const at::Tensor& tensor) const {
  if (!dispatch::is_plain(tensor)) return std::nullopt;
  const auto found = entries_.find(memory_of(tensor));
  return found != entries_.end() ? std::optional(found->second.reduced) : std::nullopt;
}

at::Tensor Weighing::cotangent(const at::Tensor& loss, int64_t rows, const Reduced& reduced) {
  const graph::TensorType type = graph::TensorType::of(loss);
  const double count = reduced.count.value_or(static_cast<double>(rows));
  if (!averages_) return filled(type, 1);
  if (!unit_) {
    are_sums_ = reduced.is_sum;
    unit_ = are_sums_ ? 1 : std::max(count, static_cast<double>(rows));
  }
  const double weight = are_sums_ ? 1 : count;
  total_ += weight;
  return filled(type, weight / *unit_);
}

}  // namespace headrace::pipeline
