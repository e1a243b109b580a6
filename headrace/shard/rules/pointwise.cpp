// Pointwise operators. A pending sum passes only through those that are linear in it.
#include <algorithm>
#include <cmath>

#include "headrace/dispatch/tensor_type.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// The results lie in memory as the first operand that spans them does.
Recipe pointwise(const ShardedCall& call) {
  Recipe recipe = call.broadcasting(call.op.schema().returns().size());
  for (size_t i = 0; recipe.fits && !recipe.results.empty() && i < call.slots().size(); ++i) {
    const SpecPointer& spec = call.slots()[i].spec;
    if (!spec || recipe.operands[i] != recipe.results[0]) continue;
    const bool is_broadcast = std::ranges::any_of(
        spec->order, [&](int64_t dim) { return spec->sizes[dim] > 1 && spec->strides[dim] == 0; });
    if (is_broadcast) continue;
    recipe.orders.assign(recipe.results.size(), spec->order);
    break;
  }
  return recipe;
}

// Zeros times infinity would put NaN into a sum whose whole has none.
bool is_plain_factor(const c10::IValue& value) {
  if (value.isTensor() && !dispatch::is_wrapped_number(value.toTensor())) return false;
  const dispatch::Bypass bypass;
  const c10::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
  return !number.isComplex() && !number.isBoolean() && std::isfinite(number.toDouble()) &&
         number.toDouble() != 0;
}

Plan plan_addition(const ShardedCall& call) {
  Recipe recipe = pointwise(call);
  if (call.slots().size() == 2 && keeps_sums(call, 0) && is_plain_factor(call["alpha"]) &&
      !dispatch::is_wrapped_number(call.slots()[1].tensor) &&
      call.slots()[0].tensor.dtype() == call.slots()[1].tensor.dtype()) {
    recipe.linear = {0, 1};
  }
  return call.plan(recipe);
}

Plan plan_scaling(const ShardedCall& call) {
  Recipe recipe = pointwise(call);
  if (keeps_sums(call, 0) && !call.has("rounding_mode") &&
      (!call.has("other") || is_plain_factor(call["other"]))) {
    recipe.linear = {0};
  }
  return call.plan(recipe);
}

// Its buffer is like the input on the CPU, and elsewhere empty.
Plan plan_log_sigmoid(const ShardedCall& call) {
  const bool has_buffer = call.slots()[0].tensor.is_cpu();
  Recipe recipe = call.recipe(has_buffer ? "...,...,...->...,..." : "...,...->...");
  if (recipe.fits && call.name().ends_with("backward")) recipe.results.resize(1);
  return call.plan(recipe);
}

}  // namespace

Plan plan_pointwise(const ShardedCall& call) { return call.plan(pointwise(call)); }

void add_pointwise(Table& table) {
  table.add({"add", "sub"}, plan_addition);
  table.add({"mul", "div", "neg"}, plan_scaling);
  table.add({"log_sigmoid_forward", "log_sigmoid_backward"}, plan_log_sigmoid);
  // These lack PyTorch's tag, in some overload or release.
  table.add({"__ilshift__",
             "__irshift__",
             "__lshift__",
             "__rshift__",
             "_add_relu",
             "_masked_scale",
             "_prelu_kernel",
             "_prelu_kernel_backward",
             "abs",
             "bitwise_and",
             "bitwise_left_shift",
             "bitwise_or",
             "bitwise_right_shift",
             "bitwise_xor",
             "celu",
             "complex",
             "copysign",
             "elu",
             "elu_backward",
             "eq",
             "floor_divide",
             "gcd",
             "ge",
             "gelu",
             "gelu_backward",
             "gt",
             "hardshrink",
             "hardshrink_backward",
             "hardsigmoid",
             "hardsigmoid_backward",
             "hardswish",
             "hardswish_backward",
             "hardtanh",
             "hardtanh_backward",
             "heaviside",
             "lcm",
             "le",
             "leaky_relu",
             "leaky_relu_backward",
             "lt",
             "masked_fill",
             "mish",
             "mish_backward",
             "ne",
             "polar",
             "relu",
             "remainder",
             "rsub",
             "rrelu_with_noise_backward",
             "softplus",
             "softplus_backward",
             "softshrink",
             "softshrink_backward",
             "threshold",
             "threshold_backward",
             "xlogy"},
            plan_pointwise);
}

}  // namespace headrace::shard
