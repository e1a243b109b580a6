#include "headrace/graph/shapes.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <iomanip>
#include <mutex>
#include <sstream>
#include <string>
#include <unordered_map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::graph {
namespace {

constexpr size_t kMostRememberedShapes = 50'000;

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

TensorType contiguous_like(const TensorType& type, c10::IntArrayRef sizes) {
  return TensorType::contiguous(sizes, type.dtype, type.device);
}

c10::DimVector shrunk(c10::DimVector sizes) {
  for (int64_t& size : sizes) size = std::min<int64_t>(size, 2);
  return sizes;
}

// A pointwise operator treats contiguous operands of any size alike, so small ones spare the time
// and the memory of a real run.
std::optional<Shapes> run_on_miniatures(const Operator& op, const Stack& arguments) {
  if (!dispatch::is_aten(op) || !op.hasTag(at::Tag::pointwise) || op.schema().is_mutable())
    return {};
  std::vector<TensorType> operands;
  c10::DimVector sizes;
  for (const at::Tensor& operand : operands_of(arguments)) {
    const TensorType& type = operands.emplace_back(type_of(operand));
    if (type != contiguous_like(type, type.sizes)) return {};
    sizes = at::infer_size_dimvector(sizes, type.sizes);
  }
  Shapes shapes = run_on(op, arguments, [](const at::Tensor& operand) {
    const TensorType type = type_of(operand);
    return stand_in(contiguous_like(type, shrunk(type.sizes)), 0);
  });
  for (Returned& result : shapes.tensors) {
    if (!result.type || result.alias || result.type != contiguous_like(*result.type, shrunk(sizes)))
      return {};
    result.type = contiguous_like(*result.type, sizes);
  }
  shapes.operands = std::move(operands);
  return shapes;
}

Shapes run_on_zeros(const Operator& op, const Stack& arguments) {
  if (std::optional<Shapes> shapes = run_on_miniatures(op, arguments)) return std::move(*shapes);
  return run_on(op, arguments,
                [](const at::Tensor& operand) { return stand_in(type_of(operand), 0); });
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
