#include "headrace/graph/miniature.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {
namespace {

// A miniature hides gaps and overlaps, so calls with no larger tensor keep theirs.
constexpr int64_t kSmallElements = 4096;

using SizeMap = std::map<int64_t, int64_t>;

// The same layout at other sizes, with no gaps.
TensorType resized(const TensorType& type, const SizeMap& sizes) {
  TensorType result = type.at_offset(0);
  for (int64_t& size : result.sizes) size = sizes.at(size);
  for (int64_t d = 0; d < type.dim(); ++d) {
    result.strides[d] = std::min<int64_t>(type.strides[d], 1);
    for (int64_t e = 0; e < type.dim(); ++e) {
      if (type.strides[e] > 0 && type.strides[e] < type.strides[d])
        result.strides[d] *= result.sizes[e];
    }
  }
  return result;
}

bool is_attention(const Operator& op) {
  return op.schema().name().starts_with("aten::_scaled_dot_product_flash_attention_for_cpu");
}

// Its results' sizes are among its arguments', and their layouts follow from the order of theirs.
bool is_alike_at_any_size(const Operator& op) {
  // clang-format off
  return (dispatch::is_aten(op) && op.hasTag(at::Tag::pointwise)) || is_attention(op) ||
         is_one_of(op, {
             "_log_softmax", "_log_softmax_backward_data", "_safe_softmax", "_softmax",
             "_softmax_backward_data", "_to_copy", "addmm", "all", "amax", "any", "argmax",
             "baddbmm", "bernoulli_", "bmm", "cat", "copy_", "embedding",
             "embedding_dense_backward", "empty_like", "fill_", "full", "gather", "gelu",
             "gelu_backward", "logsumexp", "masked_fill_", "mean", "mm", "mse_loss",
             "mse_loss_backward", "native_dropout", "native_layer_norm",
             "native_layer_norm_backward", "new_empty", "new_zeros", "nll_loss2d_backward",
             "nll_loss2d_forward", "nll_loss_backward", "nll_loss_forward", "ones", "ones_like",
             "scatter_add", "sum", "zero_", "zeros", "zeros_like"});
  // clang-format on
}

bool states_sizes(const c10::Argument& formal) {
  return formal.name() == "size" || formal.name() == "normalized_shape" ||
         formal.name() == "num_weights";
}

std::vector<int64_t> sizes_in(const c10::IValue& value) {
  return value.isInt() ? std::vector{value.toInt()} : value.toIntVector();
}

// Heads divide each other, and a concatenation's sizes add up.
SizeMap kept_sizes(const Operator& op, const Stack& arguments,
                   const std::vector<std::vector<int64_t>>& shapes) {
  SizeMap kept{{1, 1}};
  int64_t joined = 0;
  for (const std::vector<int64_t>& shape : shapes) {
    if (is_attention(op) && shape.size() > 1) kept[shape[1]] = shape[1];
    if (!is_one_of(op, {"cat"}) || shape.empty()) continue;
    const int64_t size = shape[c10::maybe_wrap_dim(arguments[1].toInt(), std::ssize(shape))];
    kept[size] = size;
    joined += size;
  }
  kept[joined] = joined;
  return kept;
}

// Gives each of the other sizes a small one of its own, and returns the inverse map.
SizeMap add_small_sizes(SizeMap& small, const std::vector<std::vector<int64_t>>& shapes) {
  SizeMap real = small;
  int64_t next = 2;
  for (const std::vector<int64_t>& shape : shapes) {
    for (const int64_t size : shape) {
      if (small.contains(size)) continue;
      while (real.contains(next)) ++next;
      real[small[size] = next] = size;
    }
  }
  return real;
}

}  // namespace

std::optional<Miniature> Miniature::of(const Operator& op, const Stack& arguments) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  if (!is_alike_at_any_size(op) || std::ranges::any_of(formals, &c10::Argument::is_out))
    return std::nullopt;
  Miniature miniature;
  std::vector<std::vector<int64_t>> shapes;
  for (const at::Tensor& operand : operands_of(arguments)) {
    miniature.operands_.push_back(TensorType::of(operand).at_offset(0));
    shapes.push_back(operand.sizes().vec());
  }
  SizeMap small = kept_sizes(op, arguments, shapes);
  for (size_t i = 0; i < formals.size(); ++i) {
    if (states_sizes(formals[i])) shapes.push_back(sizes_in(arguments[i]));
  }
  const auto elements = [](const auto& shape) { return c10::multiply_integers(shape); };
  if (shapes.empty() || elements(std::ranges::min(shapes, {}, elements)) <= 0 ||
      elements(std::ranges::max(shapes, {}, elements)) <= kSmallElements) {
    return std::nullopt;
  }
  miniature.real_sizes_ = add_small_sizes(small, shapes);
  for (size_t i = 0; i < formals.size(); ++i) {
    c10::IValue& argument =
        miniature.arguments_.emplace_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
          return is_operand(tensor) ? dispatch::make_phantom(resized(TensorType::of(tensor), small))
                                    : tensor;
        }));
    if (!states_sizes(formals[i])) continue;
    std::vector<int64_t> sizes = sizes_in(argument);
    for (int64_t& size : sizes) size = small.at(size);
    argument = argument.isInt() ? c10::IValue(sizes[0]) : c10::IValue(sizes);
  }
  return miniature;
}

std::optional<Shapes> Miniature::enlarge(Shapes shapes) const {
  for (Returned& result : shapes.tensors) {
    if (result.alias && !result.is_operand) return std::nullopt;
    if (result.type)
      result.type = result.alias ? operands_[*result.alias] : resized(*result.type, real_sizes_);
  }
  shapes.operands = operands_;
  return shapes;
}

}  // namespace headrace::graph
