#include "headrace/pipeline/eager/dry_run.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <string>
#include <utility>

#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/signature.h"
#include "headrace/graph/traits.h"

namespace headrace::pipeline {
namespace {

bool may_include_rows(const c10::Argument& formal) {
  const std::string& name = formal.name();
  return name == "size" || name == "sizes" || name == "shape" || name == "stride" ||
         name == "output_size" || name == "repeats" || name == "groups" || name == "N";
}

}  // namespace

uint64_t digest_numbers(const graph::Operator& op, const graph::Stack& arguments) {
  graph::Signature numbers;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const bool is_wrapped =
        value.isTensor() && value.toTensor().defined() && !graph::is_operand(value.toTensor());
    const bool is_scalar =
        value.isInt() && op.schema().arguments()[i].type()->kind() == c10::TypeKind::NumberType;
    if (is_wrapped || value.isDouble() || (is_scalar && value.toInt() != 1))
      numbers.add(value, /*with_numbers=*/true);
  }
  const std::string bytes = std::move(numbers).take();
  return bytes.empty() ? 0 : std::hash<std::string>()(bytes);
}

bool mentions_rows(const graph::Operator& op, const graph::Stack& arguments, int64_t rows) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& formal = op.schema().arguments()[i];
    if (formal.name().starts_with("dim") || formal.name() == "N") continue;
    if (arguments[i].isInt() && arguments[i].toInt() == rows) return true;
    if (!arguments[i].isIntList()) continue;
    const std::vector<int64_t> list = arguments[i].toIntVector();
    // Two rows also fit a size that stands for the halves of the batch.
    const bool skips_first = formal.name() == "size" && !list.empty() && rows != 2;
    if (std::find(list.begin() + (skips_first ? 1 : 0), list.end(), rows) != list.end())
      return true;
  }
  return false;
}

uint64_t CallDigest::origin_of(const at::Tensor& tensor) const {
  const void* identity = tensor.unsafeGetTensorImpl();
  const auto found = origins_.find(identity);
  if (found != origins_.end()) return found->second.second;
  return state_.contains(identity) ? std::hash<const void*>()(identity) : 0;
}

// The weak reference keeps its address from being used again.
void CallDigest::set_origin(const at::Tensor& tensor, uint64_t origin) {
  origins_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            std::pair(dispatch::WeakTensor(tensor), origin));
}

void CallDigest::add_input(const at::Tensor& tensor) {
  set_origin(tensor, digest_ = dispatch::mix_seed(digest_, 1));
}

void CallDigest::add_call(const graph::Operator& op, const graph::Stack& arguments,
                          const graph::Stack& results, bool is_optional) {
  const graph::Tensors operands = graph::operands_of(arguments);
  const graph::Tensors made = graph::operands_of(results);
  // Whether these are called, or change anything, depends on the sizes.
  if (graph::is_one_of(op, {"alias", "contiguous", "narrow", "slice"}) &&
      made.at(0).sizes() == operands[0].sizes()) {
    set_origin(made[0], origin_of(operands[0]));
    return;
  }
  graph::Signature call;
  call.add(op);
  call.add(c10::GradMode::is_enabled());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if ((value.isInt() || value.isIntList() || value.isBool() || value.isString()) &&
        !may_include_rows(op.schema().arguments()[i]))
      call.add(value, /*with_numbers=*/true);
  }
  for (const at::Tensor& operand : operands) call.add(origin_of(operand));
  for (const at::Tensor& result : made) call.add(result.dim());
  uint64_t origin = std::hash<std::string>()(std::move(call).take());
  if (!is_optional) origin = digest_ = dispatch::mix_seed(digest_, origin);
  for (size_t i = 0; i < made.size(); ++i) set_origin(made[i], dispatch::mix_seed(origin, i));
}

void CallDigest::add_output(const at::Tensor& tensor) {
  digest_ = dispatch::mix_seed(digest_, origin_of(tensor));
}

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
