#include "headrace/graph/shapes.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/dry_run.h"
#include "headrace/graph/signature.h"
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
         op.schema().name() == "headrace::uniform_like" ||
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

namespace {

constexpr size_t kMostRememberedShapes = 8192;

TensorType type_of(const at::Tensor& operand) { return TensorType::of(operand).at_offset(0); }

// Holds `contents` if that is defined, else `filler` throughout.
at::Tensor stand_in(const TensorType& type, int filler, const at::Tensor& contents = {}) {
  if (contents.defined()) return dispatch::snapshot(contents);
  at::Tensor tensor = dispatch::allocate(type);
  const int64_t count = type.extent_bytes() / type.item_bytes();
  dispatch::view_of(tensor, TensorType::contiguous({count}, type.dtype, type.device)).fill_(filler);
  return tensor;
}

Returned classify(const at::Tensor& result, const Tensors& operands) {
  if (!result.defined()) return {};
  if (!dispatch::is_plain(result)) {
    fail<CaptureError>("it makes a sparse, nested or quantized tensor, as ",
                       "Embedding(sparse=True) does. Use dense tensors.");
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (result.is_alias_of(operands[i])) {
      return {
          .type = TensorType::of(result), .alias = i, .is_operand = result.is_same(operands[i])};
    }
  }
  return {.type = TensorType::of(result).at_offset(0)};
}

Shapes run_on(const Operator& op, const Stack& arguments, Contents make_stand_in,
              bool is_on_meta = false) {
  const dispatch::Bypass bypass;
  Stack stack;
  for (const c10::IValue& argument : arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      return is_operand(tensor) ? make_stand_in(tensor) : tensor;
    }));
  }
  const Tensors operands = operands_of(stack);
  Shapes shapes;
  if (dispatch::is_random(op, stack) && !is_on_meta) {
    dispatch::call_seeded(op, stack, 0);
  } else if (dispatch::is_aten(op) || dispatch::is_move(op)) {
    // They declare their draws, and the generator is all threads'.
    op.callBoxed(stack);
  } else {
    const at::Generator generator = dispatch::default_generator();
    const dispatch::GeneratorRewind rewind(generator);
    const uint64_t next = dispatch::next_seed();
    op.callBoxed(stack);
    shapes.drew_numbers = dispatch::draw(generator) != next;
  }
  for (const c10::IValue& returned : stack) {
    shapes.returns.push_back(map_tensors(returned, [&](const at::Tensor& tensor) {
      shapes.tensors.push_back(classify(tensor, operands));
      return placeholder();
    }));
  }
  for (const at::Tensor& operand : operands) shapes.operands.push_back(TensorType::of(operand));
  return shapes;
}

// How many operators have been removed. A library may replace its own under the same name.
uint64_t count_removals() {
  static std::atomic<uint64_t> count = 0;
  struct Listener final : c10::OpRegistrationListener {
    void onOperatorRegistered(const Operator& /*op*/) override {}
    void onOperatorDeregistered(const Operator& /*op*/) override { ++count; }
  };
  static const auto registration =
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>());
  return count;
}

SharedShapes remembered(const Operator& op, const Stack& arguments,
                        c10::function_ref<Shapes()> find, bool is_rough = false) {
  static std::mutex mutex;
  static std::unordered_map<std::string, SharedShapes> known;
  std::string key = key_of(op, arguments);
  if (is_rough) key += "rough";
  if (!dispatch::is_aten(op)) key += std::to_string(count_removals());
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  auto shapes = std::make_shared<const Shapes>(find());
  const std::scoped_lock lock(mutex);
  if (known.size() >= kMostRememberedShapes) known.clear();
  return known[std::move(key)] = std::move(shapes);
}

Shapes run_on_zeros(const Operator& op, const Stack& arguments) {
  return run_on(op, arguments, [&](const at::Tensor& operand) {
    return stand_in(type_of(operand), rejects_zeros(op) ? 1 : 0);
  });
}

// The logits' gradient, where the loss leaves some of them out.
Shapes of_slice_backward(const Stack& arguments) {
  const TensorType gradient = type_of(arguments[0].toTensor());
  Shapes shapes;
  shapes.returns = {placeholder()};
  shapes.tensors = {{.type = TensorType::contiguous(arguments[1].toIntVector(), gradient.dtype,
                                                    gradient.device)}};
  shapes.operands = {gradient};
  return shapes;
}

Shapes find_shapes(const Operator& op, const Stack& arguments) {
  if (is_one_of(op, {"slice_backward"}) && !op.schema().is_mutable())
    return of_slice_backward(arguments);
  if (const std::optional<Miniature> miniature = Miniature::of(op, arguments)) {
    const Stack& small = miniature->arguments();
    std::optional<Shapes> shapes =
        miniature->enlarge(*remembered(op, small, [&] { return run_on_zeros(op, small); }));
    if (shapes) return std::move(*shapes);
  }
  return run_on_zeros(op, arguments);
}

// By its meta kernel. That of a collective sends nothing.
Shapes run_on_meta(const Operator& op, const Stack& arguments) {
  const Tensors operands = operands_of(arguments);
  c10::Device device = operands.empty() ? c10::kCPU : operands[0].device();
  Stack stack = arguments;
  if (const std::optional<int> index = op.schema().argumentIndexWithName("device")) {
    if (stack[*index].isDevice()) device = stack[*index].toDevice();
    stack[*index] = c10::Device(c10::kMeta);
  }
  const auto on_meta = [](const at::Tensor& operand) {
    TensorType type = type_of(operand);
    type.device = c10::kMeta;
    return dispatch::allocate(type);
  };
  Shapes shapes = run_on(op, stack, on_meta, /*is_on_meta=*/true);
  for (size_t i = 0; i < operands.size(); ++i) shapes.operands[i].device = operands[i].device();
  for (Returned& result : shapes.tensors) {
    if (result.type) result.type->device = device;
  }
  return shapes;
}

int64_t most_elements(const Operator& op, const Stack& arguments) {
  int64_t most = 0;
  for (const at::Tensor& operand : operands_of(arguments)) most = std::max(most, operand.numel());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = op.schema().arguments()[i].name();
    if ((name == "size" || name == "input_sizes") && arguments[i].isIntList())
      most = std::max(most, c10::multiply_integers(arguments[i].toIntVector()));
  }
  return most;
}

// Its meta kernel takes only what a GPU's does.
Shapes of_grouped_matmul(const Stack& arguments) {
  const Tensors operands = operands_of(arguments);
  std::vector<int64_t> sizes{operands[0].size(-2), operands[1].size(-1)};
  if (operands[0].dim() == operands[1].dim())
    sizes.insert(sizes.begin(), operands[operands[0].dim() == 2 ? 2 : 0].size(0));
  Shapes shapes;
  shapes.returns = {placeholder()};
  shapes.tensors = {
      {.type = TensorType::contiguous(sizes, operands[0].scalar_type(), operands[0].device())}};
  for (const at::Tensor& operand : operands) shapes.operands.push_back(type_of(operand));
  return shapes;
}

Shapes rough_shapes(const Operator& op, const Stack& arguments) {
  constexpr int64_t kMostElementsToRun = 200'000'000;
  if (is_one_of(op, {"_grouped_mm"})) return of_grouped_matmul(arguments);
  if (is_one_of(op, {"slice_backward"})) return find_shapes(op, arguments);
  try {
    return run_on_meta(op, arguments);
  } catch (const std::exception& error) {
    if (most_elements(op, arguments) <= kMostElementsToRun) return run_on_zeros(op, arguments);
    fail<CaptureError>(op.schema().name(), " is too large to run here, and fails on the meta ",
                       "device. Give it a meta kernel, or plan a smaller batch.\n", error.what());
  }
}

}  // namespace

bool is_operand(const at::Tensor& tensor) {
  return tensor.defined() && !dispatch::is_wrapped_number(tensor);
}

Tensors operands_of(const Stack& arguments) {
  Tensors operands;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (is_operand(tensor)) operands.push_back(tensor);
    });
  }
  return operands;
}

bool is_too_large(const Operator& op, const Stack& arguments) {
  constexpr int64_t kLargeElements = 4'000'000;
  return DryRun::is_active() && most_elements(op, arguments) > kLargeElements;
}

SharedShapes shapes_from_types(const Operator& op, const Stack& arguments, Contents contents) {
  if (dispatch::is_move(op)) return std::make_shared<const Shapes>(run_on_meta(op, arguments));
  if (is_too_large(op, arguments) && !Miniature::of(op, arguments))
    return remembered(op, arguments, [&] { return rough_shapes(op, arguments); }, true);
  try {
    return remembered(op, arguments, [&] { return find_shapes(op, arguments); });
  } catch (const std::exception&) {
    return shapes_from_contents(op, arguments, contents);
  }
}

SharedShapes shapes_from_contents(const Operator& op, const Stack& arguments, Contents contents) {
  return std::make_shared<const Shapes>(run_on(op, arguments, [&](const at::Tensor& operand) {
    return stand_in(type_of(operand), 1, contents(operand));
  }));
}

}  // namespace headrace::graph
