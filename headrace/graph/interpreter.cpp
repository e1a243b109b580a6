#include "headrace/graph/interpreter.h"

#include <ATen/OpMathType.h>

#include <algorithm>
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

// As under autocast.
bool is_cast_of_state(const Graph& graph, const Node& node) {
  return node.name() == "aten::_to_copy" && !graph.values[node.outputs()[0]].depends_on_batch;
}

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

void Eviction::begin(const Graph& graph, const std::set<NodeId>& nodes) {
  pending_reads_.resize(graph.values.size());
  is_held_.resize(graph.values.size());
  const auto expect = [&](size_t node) {
    is_pending_[node] = true;
    for (const ValueId input : graph.nodes[node].inputs()) ++pending_reads_[input];
  };
  for (size_t node = is_pending_.size(); node < graph.nodes.size(); ++node) {
    is_pending_.push_back(false);
    if (!graph.nodes[node].backward) expect(node);
  }
  bool has_missed = false;
  for (const NodeId node : nodes) {
    if (is_pending_[node]) continue;
    has_missed |= !graph.nodes[node].backward && !is_cast_of_state(graph, graph.nodes[node]);
    expect(node);
  }
  if (has_missed && window_ * largest_ < 2 * peak_) window_ *= 2;
}

std::vector<ValueId> Eviction::after(const Graph& graph, NodeId node) {
  const auto bytes_of = [&](ValueId value) { return graph.type(value).extent_bytes(); };
  std::vector<ValueId> evicted;
  const auto evict = [&](ValueId value) {
    is_held_[value] = false;
    bytes_ -= bytes_of(value);
    evicted.push_back(value);
  };
  const auto note_if_unread = [&](ValueId value) {
    if (!is_held_[value] || pending_reads_[value] > 0) return;
    if (is_cast_of_state(graph, *graph.producer(value))) {
      evict(value);
      return;
    }
    if (std::erase(unread_, value) == 0) unread_bytes_ += bytes_of(value);
    unread_.push_back(value);
  };
  for (const ValueId output : graph.nodes[node].outputs()) {
    if (!graph.values[output].depends_on_weights || is_held_[output]) continue;
    is_held_[output] = true;
    bytes_ += bytes_of(output);
    if (!is_cast_of_state(graph, graph.nodes[node]))
      largest_ = std::max(largest_, bytes_of(output));
  }
  peak_ = std::max(peak_, bytes_);
  is_pending_[node] = false;
  for (const ValueId input : graph.nodes[node].inputs()) {
    --pending_reads_[input];
    note_if_unread(input);
  }
  std::ranges::for_each(graph.nodes[node].outputs(), note_if_unread);
  for (; unread_bytes_ > window_ * largest_; unread_.pop_front()) {
    unread_bytes_ -= bytes_of(unread_.front());
    if (pending_reads_[unread_.front()] == 0) evict(unread_.front());
  }
  return evicted;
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
