#include "headrace/graph/interpreter.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/dispatch/random.h"

namespace headrace::graph {
namespace {

at::Tensor conform(const Node& node, const at::Tensor& result, const TensorType& type) {
  const c10::ScalarType dtype = result.scalar_type();
  if (result.sizes() != c10::IntArrayRef(type.sizes) ||
      (dtype != type.dtype && at::toOpMathType(dtype) != type.dtype)) {
    fail<ShapeChanged>(node.name(), " returned ", TensorType::of(result), " where the capture saw ",
                       type, ". Its shape depends on its operands' values: give it the tag ",
                       "dynamic_output_shape, or use an operator with a fixed shape.");
  }
  if (type.describes(result) && !result._is_zerotensor()) return result;
  return dispatch::allocate(type).copy_(result);
}

// The buffers that a node writes to. Two operands may be views of one.
class Targets {
 public:
  Targets(const Graph& graph, const Node& node, Environment& environment) {
    for (const Argument& argument : node.arguments) {
      for (size_t i = 0; i < argument.updates.size(); ++i) {
        const ValueId update = argument.updates[i];
        if (find(update) != nullptr) continue;
        buffers_.emplace_back(
            update, environment.writable(update, argument.refs[i].value, graph.type(update)));
      }
    }
  }

  [[nodiscard]] const at::Tensor* find(ValueId update) const {
    for (const auto& [value, buffer] : buffers_) {
      if (value == update) return &buffer;
    }
    return nullptr;
  }

  void move_to(Environment& environment) {
    for (auto& [value, buffer] : buffers_) environment.set(value, std::move(buffer));
  }

 private:
  c10::SmallVector<std::pair<ValueId, at::Tensor>, 1> buffers_;
};

c10::IValue bind(const Argument& argument, const Targets& targets, Environment& environment) {
  if (argument.refs.empty()) return argument.constant;
  size_t next = 0;
  return map_tensors(argument.constant, [&](const at::Tensor& tensor) {
    if (!tensor.is_same(placeholder())) return tensor;
    const size_t i = next++;
    const Ref& ref = argument.refs[i];
    if (!argument.updates.empty()) return read_as(*targets.find(argument.updates[i]), ref.type);
    if (ref.value == kBlank) return dispatch::allocate(ref.type);
    return read_as(environment.get(ref.value), ref.type);
  });
}

}  // namespace

at::Tensor Environment::writable(ValueId value, ValueId old, const TensorType& type) {
  at::Tensor buffer = allocate(value, type);
  if (old != kBlank) dispatch::bytes_of(buffer).copy_(dispatch::bytes_of(get(old)));
  return buffer;
}

at::Tensor read_as(const at::Tensor& buffer, const TensorType& type) {
  return type.offset == 0 && type.describes(buffer) ? buffer : dispatch::view_of(buffer, type);
}

void run_node(const Graph& graph, const Node& node, Environment& environment, uint64_t seed,
              const std::optional<Operator>& out_form) {
  Targets targets(graph, node, environment);
  Stack stack;
  stack.reserve(node.arguments.size() + 1);
  for (const Argument& each : node.arguments) stack.push_back(bind(each, targets, environment));
  if (out_form) {
    stack.emplace_back(environment.allocate(node.results[0], graph.type(node.results[0])));
    out_form->callBoxed(stack);
  } else if (node.random) {
    dispatch::call_seeded(node.op, stack, dispatch::mix_seed(seed, *node.random));
  } else {
    node.op.callBoxed(stack);
  }
  targets.move_to(environment);
  size_t next = 0;
  for (const c10::IValue& returned : stack) {
    for_each_tensor(returned, [&](const at::Tensor& tensor) {
      if (next == node.results.size())
        fail<ShapeChanged>(node.name(), " returned more tensors than the capture saw.");
      const ValueId value = node.results[next++];
      if (value != kBlank) environment.set(value, conform(node, tensor, graph.type(value)));
    });
  }
}

Evaluator::Evaluator(const Graph& graph, std::function<at::Tensor(ValueId)> input, uint64_t seed)
    : graph_(graph), input_(std::move(input)), seed_(seed) {}

at::Tensor Evaluator::evaluate(const Ref& ref) {
  std::set<NodeId> needed;
  for (std::vector<ValueId> open{ref.value}; !open.empty();) {
    const ValueId value = open.back();
    open.pop_back();
    const NodeId node = graph_.values[value].producer;
    if (values_.contains(value) || node == kNoNode || !needed.insert(node).second) continue;
    for (const ValueId input : graph_.nodes[node].inputs()) open.push_back(input);
  }
  if (eviction_) eviction_->begin(graph_, needed);
  for (const NodeId node : needed) {
    run_node(graph_, graph_.nodes[node], *this, seed_);
    if (!eviction_) continue;
    for (const ValueId value : eviction_->after(graph_, node)) {
      if (value != ref.value) values_.erase(value);
    }
    // A weight may have been copied from another device.
    for (const ValueId input : graph_.nodes[node].inputs()) {
      if (graph_.producer(input) == nullptr && graph_.values[input].depends_on_weights)
        values_.erase(input);
    }
  }
  return read_as(get(ref.value), ref.type);
}

const at::Tensor& Evaluator::get(ValueId value) {
  const auto found = values_.find(value);
  return found != values_.end() ? found->second : values_[value] = input_(value);
}

void Evaluator::set(ValueId value, at::Tensor tensor) { values_[value] = std::move(tensor); }

}  // namespace headrace::graph
