#include "headrace/pipeline/eager/large_results.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/traits.h"

namespace headrace::pipeline {
namespace {

using graph::TensorType;

constexpr int64_t kMostComputedBytes = 1024 * 1024;

// Null if they depend on the operands' contents, or the operator does not take them.
graph::SharedShapes shapes_of(const graph::Operator& op, const graph::Stack& arguments) {
  if (!dispatch::has_own_kernel(op) || !dispatch::is_aten(op) ||
      graph::role_of(op) != graph::Role::compute || graph::has_dynamic_shape(op))
    return nullptr;
  try {
    return graph::shapes_from_types(op, arguments, [](const at::Tensor& operand) {
      return dispatch::is_phantom(operand) ? at::Tensor() : operand;
    });
  } catch (const std::exception&) {
    return nullptr;
  }
}

bool is_large(const graph::Returned& result) {
  return result.type && !result.alias && result.type->extent_bytes() > kMostComputedBytes;
}

}  // namespace

void LargeResults::observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed run,
                           dispatch::Proceed proceed) {
  if (dispatch::has_own_kernel(op) && dispatch::is_autocast(op) && !is_casting_ &&
      !dispatch::is_random(op, stack)) {
    is_casting_ = true;
    const auto stop = c10::make_scope_exit([this] { is_casting_ = false; });
    proceed();
    return;
  }
  const graph::Tensors operands = graph::operands_of(stack);
  const graph::SharedShapes shapes = shapes_of(op, stack);
  if (!shapes || (std::ranges::none_of(shapes->tensors, is_large) &&
                  std::ranges::none_of(operands, dispatch::is_phantom))) {
    run();
    return;
  }
  if (computes_) {
    const c10::NoGradGuard no_grad;
    run();
  } else {
    stack = make_phantoms(*shapes, operands);
  }
  // Some of PyTorch's composites call other operators for operands that require grad.
  if (!c10::GradMode::is_enabled() || op.schema().is_mutable() || graph::ignores_contents(op, 0) ||
      std::ranges::none_of(operands, &at::Tensor::requires_grad))
    return;
  for (const at::Tensor& result : graph::operands_of(stack)) {
    if (result.is_floating_point() && !result.is_view()) result.set_requires_grad(true);
  }
}

graph::Stack LargeResults::make_phantoms(const graph::Shapes& shapes,
                                         const graph::Tensors& operands) {
  auto next = shapes.tensors.begin();
  const auto make = [&](const at::Tensor& /*placeholder*/) {
    const graph::Returned& result = *next++;
    if (!result.type) return at::Tensor();
    if (result.is_operand) return operands[*result.alias];
    if (result.alias) return dispatch::view_of(operands[*result.alias], *result.type);
    has_made_phantoms_ = true;
    return dispatch::make_phantom(*result.type);
  };
  graph::Stack returns;
  for (const c10::IValue& each : shapes.returns) returns.push_back(graph::map_tensors(each, make));
  return returns;
}

void fill_with_zeros(const at::Tensor& tensor) {
  if (!tensor.defined() || !dispatch::is_phantom(tensor)) return;
  const TensorType type = TensorType::of(tensor).at_offset(0);
  const at::Tensor zeros = dispatch::allocate(type);
  dispatch::bytes_of(zeros).zero_();
  dispatch::rebind(tensor, zeros.storage(), type);
}

}  // namespace headrace::pipeline
