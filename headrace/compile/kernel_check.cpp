#include "headrace/compile/kernel_check.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "headrace/dispatch/random.h"
#include "headrace/graph/interpreter.h"

namespace headrace::compile {
namespace {

using graph::Tensors;
using graph::TensorType;
using graph::ValueId;

// From its first element to its last, as one row.
at::Tensor memory_of(const at::Tensor& tensor) {
  const int64_t count = TensorType::of(tensor).extent_bytes() / tensor.element_size();
  return dispatch::view_of(tensor,
                           TensorType::contiguous({count}, tensor.scalar_type(), tensor.device()));
}

// To a type that differs only in its dtype.
at::Tensor converted(const at::Tensor& tensor, const TensorType& type) {
  return dispatch::view_of(memory_of(tensor).to(type.dtype), type);
}

// Odd multiples of 1/16 up to 2. So few numbers seldom come within a rounding of a threshold, and
// they tie for a maximum.
at::Tensor noise(const TensorType& type, bool is_positive, const at::Generator& generator) {
  at::Tensor tensor = dispatch::allocate(type);
  memory_of(tensor).random_(is_positive ? 0 : -16, 16, generator).add_(0.5).div_(8);
  return tensor;
}

// Eight roundings in half precision, and what sums in another order lose in single.
double tolerance_of(const FusedNodes& fused) {
  std::vector<ValueId> values(fused.reads.begin(), fused.reads.end());
  for (const graph::NodeId id : fused.nodes)
    std::ranges::copy(fused.graph.nodes[id].outputs(), std::back_inserter(values));
  const auto has = [&](c10::ScalarType dtype) {
    return std::ranges::any_of(values,
                               [&](ValueId v) { return fused.graph.type(v).dtype == dtype; });
  };
  if (has(c10::kBFloat16)) return 0x1p-5;
  return has(c10::kHalf) ? 0x1p-8 : 1e-4;
}

// Within a share of each element and of the tensor's typical size. A result whose terms cancel is
// all rounding, which the last term allows for.
bool is_close(const at::Tensor& actual, const at::Tensor& expected, double tolerance) {
  // A few of many comparisons are within a rounding of their threshold.
  constexpr int64_t kElementsPerFlip = 100'000;
  if (!expected.is_floating_point()) {
    const int64_t flips =
        expected.scalar_type() == c10::kBool ? expected.numel() / kElementsPerFlip : 0;
    return actual.ne(expected).count_nonzero().item<int64_t>() <= flips;
  }
  constexpr int64_t kAtOnce = 1U << 24U;  // which bounds the memory that comparing takes
  const int64_t step = std::max<int64_t>(1, kAtOnce / (expected.numel() / expected.size(0)));
  const c10::ScalarType wide = at::toOpMathType(expected.scalar_type());
  for (int64_t first = 0; first < expected.size(0); first += step) {
    const at::Tensor wanted = expected.slice(0, first, first + step).to(wide);
    const auto typical = wanted.nan_to_num(0, 0, 0).abs_().mean().item<double>();
    if (!actual.slice(0, first, first + step)
             .to(wide)
             .allclose(wanted, tolerance, (tolerance * typical) + 1e-6, /*equal_nan=*/true)) {
      return false;
    }
  }
  return true;
}

// Frees each value after its last reader.
class Unfused final : public graph::Environment {
 public:
  Unfused(const FusedNodes& fused, const Tensors& inputs) : fused_(fused) {
    for (size_t i = 0; i < inputs.size(); ++i) values_[fused.reads[i]] = inputs[i];
    for (const ValueId value : fused.writes) ++readers_[value];
    for (const graph::NodeId id : fused.nodes) {
      for (const ValueId value : fused.graph.nodes[id].inputs()) ++readers_[value];
    }
  }

  Tensors run() {
    for (const graph::NodeId id : fused_.nodes) {
      const graph::Node& node = fused_.graph.nodes[id];
      node.name().ends_with("norm_backward") ? run_widened(node)
                                             : run_node(fused_.graph, node, *this, /*seed=*/0);
      for (const ValueId value : node.inputs()) {
        if (--readers_[value] == 0) values_.erase(value);
      }
    }
    Tensors outputs;
    for (const ValueId value : fused_.writes) outputs.push_back(values_.at(value));
    return outputs;
  }

  // An operand that the kernel does not read changes no result.
  const at::Tensor& get(ValueId value) override {
    at::Tensor& tensor = values_[value];
    if (!tensor.defined()) tensor = dispatch::allocate(fused_.graph.type(value));
    return tensor;
  }

  void set(ValueId value, at::Tensor tensor) override { values_[value] = std::move(tensor); }

 private:
  // In single precision or better, since some of ATen's norms sum their rows in half.
  void run_widened(graph::Node node) {
    graph::Graph wide{.values = fused_.graph.values};
    for (graph::Value& value : wide.values) value.type.dtype = at::toOpMathType(value.type.dtype);
    for (graph::Argument& argument : node.arguments) {
      for (graph::Ref& ref : argument.refs) ref.type.dtype = at::toOpMathType(ref.type.dtype);
    }
    graph::Evaluator values(
        wide, [&](ValueId value) { return converted(get(value), wide.type(value)); }, /*seed=*/0);
    run_node(wide, node, values, /*seed=*/0);
    for (const ValueId value : node.outputs())
      set(value, converted(values.get(value), fused_.graph.type(value)));
  }

  const FusedNodes& fused_;
  std::unordered_map<ValueId, at::Tensor> values_;
  std::unordered_map<ValueId, int> readers_;
};

}  // namespace

Tensors FusedNodes::run_unfused(const Tensors& inputs) const {
  return Unfused(*this, inputs).run();
}

bool agrees_with_aten(const FusedNodes& fused, Tensors inputs, Kernel kernel) {
  const c10::Device device = fused.graph.type(fused.writes[0]).device;
  const at::Generator generator = dispatch::new_generator({device}, /*seed=*/0);
  const double tolerance = tolerance_of(fused);
  // A negative number may be outside a function's domain, and its NaN hide the rest of a sum.
  for (const bool is_positive : {false, true}) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const TensorType& type = fused.graph.type(fused.reads[i]);
      if (c10::isFloatingType(type.dtype) && !type.is_number)
        inputs[i] = noise(type, is_positive, generator);
    }
    const Tensors expected = fused.run_unfused(inputs);
    const Tensors actual = kernel(inputs);
    bool has_nan = false;
    for (size_t i = 0; i < expected.size(); ++i) {
      if (!is_close(actual[i].unsqueeze(-1), expected[i].unsqueeze(-1), tolerance)) return false;
      has_nan |= expected[i].isnan().any().item<bool>();
    }
    if (!has_nan) break;
  }
  return true;
}

}  // namespace headrace::compile
