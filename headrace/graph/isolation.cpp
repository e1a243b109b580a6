#include "headrace/graph/isolation.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "headrace/graph/passes.h"

namespace headrace::graph {
namespace {

// A buffer that the model replaces is copied after the forward pass.
bool stage_computes(const Graph& graph, const StageSpan& nodes, ValueId value) {
  const NodeId node = graph.values[value].producer;
  if (node == kNoNode) return nodes.begin == 0;
  if (std::cmp_less(node, nodes.backward)) return nodes.has(node);
  return stage_computes(graph, nodes, graph.nodes[node].inputs().back());
}

void drop_other_stages_effects(Capture& capture, const StageExtent& stage) {
  std::erase_if(capture.updates, [&](const Update& update) {
    return capture.sources[update.source].kind == Source::Kind::argument ||
           !stage_computes(capture.graph, stage.nodes, update.ref.value);
  });
  size_t index = 0;
  for (Guard& guard : std::exchange(capture.guards, {})) {
    if (stage.guards.has(index++)) capture.guards.push_back(std::move(guard));
  }
  capture.statistics.clear();
  capture.marks.clear();
  capture.kept.clear();
}

// Where an input lies in the buffer that the stage's nodes read.
struct InputPlace {
  TensorType view;
  ValueId argument = kBlank;
};

void add_write(Graph& graph, const char* name, Ref target, ValueId result,
               std::vector<Argument> others) {
  others.insert(others.begin(),
                {.constant = placeholder(), .refs = {std::move(target)}, .updates = {result}});
  graph.add_node({.op = find_operator(name), .arguments = std::move(others), .results = {kBlank}});
}

// Makes `buffer` from the inputs that are views of it, and says whether they fill it.
bool assemble_buffer(Graph& graph, ValueId buffer, const std::vector<InputPlace>& places) {
  const TensorType type = graph.type(buffer);
  const bool is_filled =
      std::ranges::any_of(places, [&](const InputPlace& each) { return each.view.covers(type); });
  ValueId contents = kBlank;
  if (!is_filled) {
    contents = graph.add_value(type);
    add_write(graph, "aten::zero_", {.type = type}, contents, {});
  }
  for (const InputPlace& place : places) {
    Ref target{.value = contents, .type = place.view};
    Ref source = graph.ref(place.argument);
    for (int64_t d = 0; d < target.type.dim(); ++d) {
      if (target.type.strides[d] != 0 || target.type.sizes[d] == 0) continue;
      target.type.sizes[d] = source.type.sizes[d] = 1;  // an expanded dimension
    }
    contents = &place == &places.back() ? buffer : graph.add_value(type);
    add_write(graph, "aten::copy_", std::move(target), contents,
              {Argument::of(std::move(source)), {.constant = false}});
  }
  return is_filled;
}

void check_writes(const Node& node, const std::set<ValueId>& partial) {
  for (const Argument& argument : node.arguments) {
    const auto is_partial = [&](const Ref& ref) { return partial.contains(ref.value); };
    if (argument.updates.empty() || std::ranges::none_of(argument.refs, is_partial)) continue;
    fail<CaptureError>(node.name(), " writes to an input that is part of a larger tensor. Call ",
                       "clone() on that part before the split.");
  }
}

void keep_stage_nodes(Capture& capture, const StageExtent& stage) {
  Graph& graph = capture.graph;
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (Value& value : graph.values) value.producer = kNoNode;
  std::map<ValueId, std::vector<InputPlace>> buffers;
  for (const Source& source : capture.sources) {
    if (source.kind != Source::Kind::argument || source.index < stage.model_arguments) continue;
    const Ref& input = stage.inputs[source.index - stage.model_arguments];
    buffers[input.value].push_back({.view = input.type, .argument = source.value});
  }
  std::set<ValueId> partial;
  for (const auto& [buffer, places] : buffers) {
    if (!assemble_buffer(graph, buffer, places)) partial.insert(buffer);
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!stage.nodes.has(i)) continue;
    check_writes(nodes[i], partial);
    graph.add_node(std::move(nodes[i]));
  }
}

// For each value, whether the stage reads, updates or differentiates it.
std::vector<bool> values_in_use(const Capture& capture) {
  const Graph& graph = capture.graph;
  std::vector<ValueId> roots;
  const std::vector<bool> live = live_nodes(capture);
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i]) std::ranges::copy(graph.nodes[i].inputs(), std::back_inserter(roots));
  }
  for (const Guard& guard : capture.guards) roots.push_back(guard.ref.value);
  for (const Output& output : capture.outputs) roots.push_back(output.ref.value);
  for (const Update& update : capture.updates)
    roots.push_back(capture.sources[update.source].value);
  for (const Term& term : capture.gradients) {
    roots.insert(roots.end(), {term.ref.value, capture.sources[term.source].value});
  }
  return graph.ancestors(roots);
}

// The rest may then change between the stage's forward and backward pass.
void keep_stage_sources(Capture& capture, size_t model_arguments) {
  std::vector<bool> unmet = values_in_use(capture);
  std::map<size_t, size_t> moved;
  size_t next = 0;
  for (Source& source : std::exchange(capture.sources, {})) {
    const size_t index = next++;
    const bool is_argument = source.kind == Source::Kind::argument;
    if (!unmet[source.value] || (is_argument && source.index < model_arguments)) continue;
    if (is_argument) source.index -= model_arguments;
    unmet[source.value] = false;
    moved[index] = capture.sources.size();
    capture.sources.push_back(std::move(source));
  }
  for (const Node& node : capture.graph.nodes) {
    for (const ValueId output : node.outputs()) unmet[output] = false;
  }
  const auto is_lost = [&](const Term& term) { return !moved.contains(term.source); };
  if (std::ranges::count(unmet, true) > 0 || std::ranges::any_of(capture.gradients, is_lost)) {
    fail<CaptureError>("it needs more of an earlier stage than the tensors that its operators ",
                       "read, as when a custom autograd function or a checkpoint spans the split.");
  }
  for (Update& update : capture.updates) update.source = moved.at(update.source);
  for (Term& term : capture.gradients) term.source = moved.at(term.source);
}

}  // namespace

void isolate_stage(Capture& capture, const StageExtent& stage) {
  drop_other_stages_effects(capture, stage);
  keep_stage_nodes(capture, stage);
  keep_stage_sources(capture, stage.model_arguments);
}

}  // namespace headrace::graph
