#include "headrace/graph/losses.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <iterator>

#include "headrace/base/error.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {
namespace {

ReductionKind kind_of(const Operator& op) {
  if (is_one_of(op, {"mean"})) return ReductionKind::mean;
  if (is_one_of(op, {"sum"})) return ReductionKind::sum;
  const bool is_other =
      is_one_of(op, {"max", "min", "amax", "amin", "argmax", "argmin", "median", "std", "var",
                     "prod", "logsumexp", "linalg_vector_norm", "norm", "all", "any"});
  return is_other ? ReductionKind::other : ReductionKind::unknown;
}

// On one number, whether it gives a multiple of it.
bool scales(const Operator& op) {
  return is_one_of(op, {"neg", "sum", "mean", "clone", "_to_copy", "stack", "cat", "mul", "mul_",
                        "div", "div_"});
}

// `number` is None for a factor that is a tensor, which may have been made from the rows.
template <class Count>
Reducing<Count> scaled(Reducing<Count> reduced, const Operator& op, const c10::IValue& number) {
  if (!is_one_of(op, {"mul", "mul_", "div", "div_"})) return reduced;
  for (LossTerm& term : reduced.terms) {
    if (number.isNone() || (number.isTensor() && is_operand(number.toTensor()))) {
      term.is_declared = false;
      continue;
    }
    const double factor =
        (number.isTensor() ? number.toTensor().item() : number.toScalar()).toDouble();
    term.scale = term.scale.value_or(1) * (is_one_of(op, {"mul", "mul_"}) ? factor : 1 / factor);
  }
  return reduced;
}

template <class Count>
Reducing<Count> with_fixed_terms(Reducing<Count> sum,
                                 const std::vector<ReducedOperand<Count>>& terms) {
  sum.has_fixed_term = std::ranges::any_of(terms, [](const ReducedOperand<Count>& term) {
    return term.is_fixed || (term.reduced != nullptr && term.reduced->has_fixed_term);
  });
  return sum;
}

// For an operator on scalars, some of which are `reductions`. `result` has all their counts.
template <class Count>
Reducing<Count> of_scalars(const Operator& op, const std::vector<ReducedOperand<Count>>& operands,
                           const std::vector<const Reducing<Count>*>& reductions,
                           const c10::IValue& second, Reducing<Count> result,
                           c10::function_ref<Count()> divisor) {
  if (is_one_of(op, {"add", "add_", "sub", "sub_", "rsub"})) {
    if (reductions.size() == 1) return with_fixed_terms(*reductions[0], operands);
    for (const Reducing<Count>* each : reductions) {
      std::ranges::copy(each->terms, std::back_inserter(result.terms));
    }
    return with_fixed_terms(std::move(result), operands);
  }
  const bool divides = is_one_of(op, {"div", "div_"});
  const bool is_divisor = divides && operands[0].reduced == nullptr;
  if (reductions.size() == 1 && scales(op) && !is_divisor) {
    return scaled(*reductions[0], op, operands.size() == 1 ? second : c10::IValue());
  }
  // A mean written out, such as (loss * mask).sum() / mask.sum(), or one guarded against 0.
  const bool is_ratio = divides && reductions.size() == 2;
  if (is_ratio) result.mixed_counts.push_back(divisor());
  const bool may_be_mean = is_ratio || is_one_of(op, {"where", "nan_to_num"});
  result.terms = {{.kind = may_be_mean ? ReductionKind::unknown : ReductionKind::other}};
  return result;
}

}  // namespace

std::optional<LossCall<at::Tensor>> as_loss_call(const Operator& op, const Stack& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const auto named = [&](std::string_view name) {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  };
  const c10::IValue reduction = named("reduction");
  if (!reduction.isInt() || reduction.toInt() == at::Reduction::None) return std::nullopt;
  if (reduction.toInt() == at::Reduction::Sum) return {{.kind = ReductionKind::sum}};
  LossCall<at::Tensor> loss;
  if (schema.name().starts_with("aten::") && !named("ignore_index").isNone() &&
      !named("target").toTensor().is_floating_point()) {
    loss.target = named("target").toTensor();
    loss.ignore_index = named("ignore_index").toInt();
    for (const at::Tensor& weights : operands_of({named("weight")})) loss.class_weights = weights;
  }
  return loss;
}

at::Tensor count_targets(const LossCall<at::Tensor>& loss) {
  const at::Tensor counted = loss.target->ne(loss.ignore_index);
  if (!loss.class_weights) return counted.sum();
  return loss.class_weights->take(loss.target->mul(counted).to(c10::kLong)).mul(counted).sum();
}

bool may_average(const Operator& op) { return is_one_of(op, {"mean", "div"}); }

template <class Count>
std::optional<Reducing<Count>> follow_reduction(const Operator& op,
                                                const std::vector<ReducedOperand<Count>>& operands,
                                                const c10::IValue& second, bool gives_scalar,
                                                c10::function_ref<Count()> divisor) {
  Reducing<Count> result;
  std::vector<const Reducing<Count>*> reductions;
  for (const ReducedOperand<Count>& operand : operands) {
    if (operand.reduced == nullptr) continue;
    reductions.push_back(operand.reduced);
    if (operand.reduced->count) result.mixed_counts.push_back(*operand.reduced->count);
    std::ranges::copy(operand.reduced->mixed_counts, std::back_inserter(result.mixed_counts));
  }
  if (!gives_scalar) return result.mixed_counts.empty() ? std::nullopt : std::optional(result);
  if (std::ranges::any_of(operands, [](const auto& operand) { return operand.elements != 1; })) {
    const bool may_be_mean = kind_of(op) == ReductionKind::sum && operands[0].may_hold_means;
    result.terms = {{.kind = may_be_mean ? ReductionKind::unknown : kind_of(op),
                     .elements = operands[0].elements}};
    return result;
  }
  if (reductions.empty()) return std::nullopt;
  if (is_one_of(op, {"copy_"})) {
    const Reducing<Count>* source = operands.back().reduced;
    return source != nullptr ? std::optional(*source) : std::nullopt;
  }
  return of_scalars(op, operands, reductions, second, std::move(result), divisor);
}

template std::optional<Reducing<double>> follow_reduction(
    const Operator&, const std::vector<ReducedOperand<double>>&, const c10::IValue&, bool,
    c10::function_ref<double()>);
template std::optional<Reducing<Ref>> follow_reduction(const Operator&,
                                                       const std::vector<ReducedOperand<Ref>>&,
                                                       const c10::IValue&, bool,
                                                       c10::function_ref<Ref()>);

void check_loss(const Tensors& outputs) {
  if (outputs.empty() || outputs.size() > 2 || outputs.back().numel() != 1 ||
      outputs[0].numel() != 1 || !outputs[0].is_floating_point()) {
    std::vector<TensorType> types;
    for (const at::Tensor& output : outputs) types.push_back(TensorType::of(output));
    fail<ArgumentError>("Pipeline.step: the loss must be one floating-point number, or (sum, ",
                        "count), but is (", join(types), "). Pass a loss_fn that reduces it.");
  }
  if (!outputs[0].requires_grad()) {
    fail<ArgumentError>("Pipeline.step: the loss depends on nothing that requires grad. Unfreeze ",
                        "a parameter, or call the pipeline itself to evaluate.");
  }
  if (outputs.size() == 2 && outputs[1].requires_grad()) {
    fail<ArgumentError>("Pipeline.step: the count of (sum, count) requires grad. Detach it.");
  }
}

}  // namespace headrace::graph
