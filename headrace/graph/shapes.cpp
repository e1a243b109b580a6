#include "headrace/graph/shapes.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <unordered_map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {
namespace {

constexpr size_t kMostRememberedShapes = 50'000;
// A miniature hides gaps and overlaps, so operands with no size this long keep theirs.
constexpr int64_t kLongSize = 1024;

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

Shapes run_on(const Operator& op, const Stack& arguments, Contents make_stand_in) {
  const dispatch::Bypass bypass;
  Stack stack;
  for (const c10::IValue& argument : arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      return is_operand(tensor) ? make_stand_in(tensor) : tensor;
    }));
  }
  const Tensors operands = operands_of(stack);
  Shapes shapes;
  if (dispatch::is_random(op, stack)) {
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

// The same layout at other sizes, with no gaps.
TensorType resized(const TensorType& type, const std::map<int64_t, int64_t>& sizes) {
  TensorType result = type;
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

// Its results' sizes are among its operands', and their layouts follow from the order of theirs.
bool is_alike_at_any_size(const Operator& op) {
  return (dispatch::is_aten(op) && op.hasTag(at::Tag::pointwise)) ||
         is_one_of(op, {"_log_softmax", "_log_softmax_backward_data", "_softmax",
                        "_softmax_backward_data", "_to_copy", "addmm", "amax", "argmax",
                        "logsumexp", "mm", "nll_loss2d_backward", "nll_loss2d_forward",
                        "nll_loss_backward", "nll_loss_forward", "sum"});
}

// Small operands spare the time and the memory of a real run, and logits may fit in none. Each size
// stands for one of the real ones.
std::optional<Shapes> run_on_miniatures(const Operator& op, const Stack& arguments) {
  if (!is_alike_at_any_size(op) ||
      std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out))
    return {};
  std::vector<TensorType> operands;
  std::map<int64_t, int64_t> small{{0, 0}, {1, 1}};
  for (const at::Tensor& operand : operands_of(arguments)) {
    for (const int64_t size : operands.emplace_back(type_of(operand)).sizes) small[size];
  }
  std::map<int64_t, int64_t> large;
  for (auto& [size, miniature] : small) large[miniature = std::ssize(large)] = size;
  const auto has_gaps = [](const TensorType& type) { return !type.is_dense(); };
  if (small.rbegin()->first < kLongSize &&
      (op.schema().is_mutable() || std::ranges::any_of(operands, has_gaps)))
    return {};
  if (std::ranges::any_of(operands, [](const TensorType& type) { return type.numel() == 0; }))
    return {};
  Shapes shapes = run_on(op, arguments, [&](const at::Tensor& operand) {
    return stand_in(resized(type_of(operand), small), 0);
  });
  for (Returned& result : shapes.tensors) {
    if (!result.type || (result.alias && !result.is_operand)) return {};
    result.type = result.alias ? operands[*result.alias] : resized(*result.type, large);
  }
  shapes.operands = std::move(operands);
  return shapes;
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

Shapes run_on_zeros(const Operator& op, const Stack& arguments) {
  if (is_one_of(op, {"slice_backward"}) && !op.schema().is_mutable())
    return of_slice_backward(arguments);
  if (std::optional<Shapes> shapes = run_on_miniatures(op, arguments)) return std::move(*shapes);
  return run_on(op, arguments, [&](const at::Tensor& operand) {
    return stand_in(type_of(operand), rejects_zeros(op) ? 1 : 0);
  });
}

// Its shape function sends nothing.
Shapes run_on_meta(const Operator& op, const Stack& arguments) {
  Shapes shapes = run_on(op, arguments, [](const at::Tensor& operand) {
    TensorType type = type_of(operand);
    type.device = c10::kMeta;
    return dispatch::allocate(type);
  });
  const at::Tensor piece = operands_of(arguments).at(0);
  shapes.operands = {type_of(piece)};
  shapes.tensors.at(0).type->device = piece.device();
  return shapes;
}

void write_key(std::ostream& out, const c10::IValue& value) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) write_key(out, item);
  } else if (!value.isTensor()) {
    out << value.tagKind() << value;
  } else if (const at::Tensor& tensor = value.toTensor(); tensor.defined()) {
    out << TensorType::of(tensor).at_offset(0) << tensor.strides() << is_operand(tensor);
  }
  out << ';';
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

std::string key_of(const Operator& op, const Stack& arguments) {
  std::ostringstream key;
  key << std::setprecision(17) << op.operator_name() << dispatch::describe_modes();
  for (const c10::IValue& argument : arguments) write_key(key, argument);
  return key.str();
}

Shapes shapes_from_types(const Operator& op, const Stack& arguments, Contents contents) {
  static std::mutex mutex;
  static std::unordered_map<std::string, Shapes> remembered;
  if (dispatch::is_move(op)) return run_on_meta(op, arguments);
  std::string key = key_of(op, arguments);
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  }
  Shapes shapes;
  try {
    shapes = run_on_zeros(op, arguments);
  } catch (const std::exception&) {
    return shapes_from_contents(op, arguments, contents);
  }
  // A library may replace its own operator under the same name.
  if (!dispatch::is_aten(op)) return shapes;
  const std::scoped_lock lock(mutex);
  if (remembered.size() >= kMostRememberedShapes) remembered.clear();
  return remembered[std::move(key)] = std::move(shapes);
}

Shapes shapes_from_contents(const Operator& op, const Stack& arguments, Contents contents) {
  return run_on(op, arguments, [&](const at::Tensor& operand) {
    return stand_in(type_of(operand), 1, contents(operand));
  });
}

}  // namespace headrace::graph
