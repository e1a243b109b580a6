#include "headrace/graph/losses.h"

#include <ATen/core/Reduction.h>

#include "headrace/base/error.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {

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

ReductionKind kind_of(const Operator& op) {
  if (is_one_of(op, {"mean"})) return ReductionKind::mean;
  if (is_one_of(op, {"sum"})) return ReductionKind::sum;
  const bool is_other =
      is_one_of(op, {"max", "min", "amax", "amin", "argmax", "argmin", "median", "std", "var",
                     "prod", "logsumexp", "linalg_vector_norm", "norm", "all", "any"});
  return is_other ? ReductionKind::other : ReductionKind::unknown;
}

bool may_average(const Operator& op) { return is_one_of(op, {"mean", "div"}); }

bool scales(const Operator& op) {
  return is_one_of(op, {"neg", "sum", "mean", "clone", "_to_copy", "mul", "mul_", "div", "div_"});
}

std::optional<double> factor_of(const Operator& op, const c10::IValue& number) {
  if (!is_one_of(op, {"mul", "mul_", "div", "div_"})) return std::nullopt;
  const double factor =
      (number.isTensor() ? number.toTensor().item() : number.toScalar()).toDouble();
  return is_one_of(op, {"mul", "mul_"}) ? factor : 1 / factor;
}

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
