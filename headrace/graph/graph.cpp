#include "headrace/graph/graph.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/phantom.h"

namespace headrace::graph {
namespace {

bool is_list_of_tensors(const c10::IValue& value) {
  return value.isList() && std::ranges::any_of(value.toListRef(), &c10::IValue::isTensor);
}

// Marks `to` wherever `from` holds a mark.
void spread(const ValueIds& from, const ValueIds& to, std::vector<bool>& marked) {
  if (std::ranges::none_of(from, [&](ValueId value) -> bool { return marked[value]; })) return;
  for (const ValueId value : to) marked[value] = true;
}

std::vector<bool> marks_at(std::span<const ValueId> roots, size_t count) {
  std::vector<bool> marked(count);
  for (const ValueId root : roots) marked[root] = true;
  return marked;
}

}  // namespace

Argument Argument::of(Ref ref) { return {.constant = placeholder(), .refs = {std::move(ref)}}; }

const Ref* Node::operand(size_t index) const {
  const Argument& chosen = arguments.at(index);
  return chosen.constant.isTensor() && chosen.refs.size() == 1 ? chosen.refs.data() : nullptr;
}

const Argument* Node::argument(std::string_view name) const {
  const std::optional<int> index = op.schema().argumentIndexWithName(name);
  return index ? &arguments[*index] : nullptr;
}

const Ref& Node::operand_named(std::string_view name) const {
  const Argument* found = argument(name);
  if (found == nullptr || found->refs.empty())
    fail(this->name(), " has no tensor named ", name, '.');
  return found->refs[0];
}

ValueIds Node::inputs() const {
  ValueIds values;
  for (const Argument& each : arguments) {
    for (const Ref& ref : each.refs) {
      if (ref.value != kBlank) values.push_back(ref.value);
    }
  }
  return values;
}

ValueIds Node::outputs() const {
  ValueIds values;
  for (const ValueId result : results) {
    if (result != kBlank) values.push_back(result);
  }
  for (const Argument& each : arguments) {
    for (const ValueId update : each.updates) {
      if (std::ranges::find(values, update) == values.end()) values.push_back(update);
    }
  }
  return values;
}

ValueId Node::output() const {
  if (!results.empty() && results[0] != kBlank) return results[0];
  const ValueIds all = outputs();
  if (all.empty()) fail(name(), " has no result.");
  return all[0];
}

void Node::rename(const std::map<ValueId, ValueId>& names) {
  const auto replace = [&](ValueId& value) {
    if (const auto found = names.find(value); found != names.end()) value = found->second;
  };
  std::ranges::for_each(results, replace);
  for (Argument& each : arguments) {
    std::ranges::for_each(each.refs, replace, &Ref::value);
    std::ranges::for_each(each.updates, replace);
  }
}

ValueId Graph::add_value(const TensorType& type) {
  values.push_back({.type = type.at_offset(0)});
  return static_cast<ValueId>(values.size()) - 1;
}

void Graph::add_node(Node node) {
  const ValueIds inputs = node.inputs();
  for (const ValueId output : node.outputs()) {
    Value& value = values[output];
    value.producer = static_cast<NodeId>(nodes.size());
    value.depends_on_batch |= node.random.has_value();
    value.depends_on_weights |= node.has_effect;  // a collective, which must not run ahead of time
    for (const ValueId input : inputs) {
      value.depends_on_weights |= values[input].depends_on_weights;
      value.depends_on_buffers |= values[input].depends_on_buffers;
      value.depends_on_batch |= values[input].depends_on_batch;
    }
  }
  nodes.push_back(std::move(node));
}

void Graph::rebuild(c10::function_ref<void(Node)> emit) {
  for (Value& value : values) value.producer = kNoNode;
  for (Node& node : std::exchange(nodes, {})) emit(std::move(node));
}

const Node* Graph::producer(ValueId value) const {
  const NodeId node = values[value].producer;
  return node == kNoNode ? nullptr : &nodes[node];
}

std::vector<bool> Graph::ancestors(std::span<const ValueId> roots) const {
  std::vector<bool> marked = marks_at(roots, values.size());
  for (size_t i = nodes.size(); i-- > 0;) spread(nodes[i].outputs(), nodes[i].inputs(), marked);
  return marked;
}

std::vector<bool> Graph::descendants(std::span<const ValueId> roots) const {
  std::vector<bool> marked = marks_at(roots, values.size());
  for (const Node& node : nodes) spread(node.inputs(), node.outputs(), marked);
  return marked;
}

const at::Tensor& placeholder() {
  static const at::Tensor tensor =
      dispatch::tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr()),
                            TensorType::contiguous({0}, c10::kByte, c10::kCPU));
  return tensor;
}

Stack phantom_arguments(const Node& node) {
  Stack arguments;
  for (const Argument& argument : node.arguments) {
    const Ref* ref = argument.refs.begin();
    arguments.push_back(map_tensors(argument.constant, [&](const at::Tensor& tensor) {
      return tensor.is_same(placeholder()) ? dispatch::make_phantom((ref++)->type) : tensor;
    }));
  }
  return arguments;
}

Operator find_operator(const char* name, const char* overload) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
}

void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) visit(value.toTensor());
  if (!value.isList() || value.isIntList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return replace(value.toTensor());
  if (!is_list_of_tensors(value)) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

}  // namespace headrace::graph
