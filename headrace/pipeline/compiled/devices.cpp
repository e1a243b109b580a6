#include "headrace/pipeline/compiled/devices.h"

#include <algorithm>

namespace headrace::pipeline {
namespace {

void retarget_type(graph::TensorType& type, c10::Device from, c10::Device to) {
  if (type.device == from) type.device = to;
}

void retarget_argument(graph::Argument& argument, c10::Device from, c10::Device to) {
  for (graph::Ref& ref : argument.refs) retarget_type(ref.type, from, to);
  if (!argument.constant.isDevice()) return;
  const c10::Device named = argument.constant.toDevice();
  if (named == from || named == c10::Device(from.type())) argument.constant = to;
}

std::map<const graph::Source*, int> first_stages(const graph::Capture& capture,
                                                 const graph::Cut& cut) {
  const graph::Graph& graph = capture.graph;
  const std::vector<int> stages = graph::assign_stages(capture, cut);
  std::map<const graph::Source*, int> first;
  const auto note = [&](const graph::Source& source, graph::NodeId node) {
    if (source.kind == graph::Source::Kind::state && node != graph::kNoNode) {
      first.try_emplace(&source, stages[node]);
    }
  };
  for (graph::NodeId node = 0; node < std::ssize(graph.nodes); ++node) {
    for (const graph::ValueId input : graph.nodes[node].inputs()) {
      if (graph.producer(input) == nullptr) note(capture.source_of(input), node);
    }
  }
  for (const graph::Update& update : capture.updates) {
    note(capture.sources[update.source], graph.values[update.ref.value].producer);
  }
  return first;
}

// With its final dot.
std::string owner_of(const graph::Source& source) {
  return source.name.substr(0, source.name.rfind('.') + 1);
}

}  // namespace

void check_on_one_device(const graph::Capture& capture, c10::Device device) {
  for (const graph::Value& value : capture.graph.values) {
    if (value.type.device == device || value.type.device.is_cpu()) continue;
    fail<CaptureError>("Headrace cannot capture this model: it names the device of a tensor, ",
                       value.type, ", or reads one there that is not its own. Take each device ",
                       "from an argument or a weight, and register such a tensor as a buffer.");
  }
}

void retarget(graph::Capture& capture, c10::Device from, c10::Device to) {
  for (graph::Value& value : capture.graph.values) retarget_type(value.type, from, to);
  for (graph::Node& node : capture.graph.nodes) {
    for (graph::Argument& argument : node.arguments) retarget_argument(argument, from, to);
  }
  for (graph::Term& term : capture.gradients) retarget_type(term.ref.type, from, to);
}

void retarget(compile::Sections& sections, c10::Device from, c10::Device to) {
  for (compile::Section& section : sections) {
    for (graph::Term& term : section.terms) retarget_type(term.ref.type, from, to);
  }
}

std::map<std::string, int> home_stages(const graph::Capture& capture, const graph::Cut& cut) {
  const std::map<const graph::Source*, int> first = first_stages(capture, cut);
  std::map<std::string, int> by_module;
  for (const auto& [source, stage] : first) {
    if (source->is_parameter) by_module.try_emplace(owner_of(*source), stage);
  }
  by_module.erase("");  // the model's own may be for any of its stages
  std::map<std::string, int> homes;
  for (const auto& [source, stage] : first) {
    const auto module = source->is_parameter ? by_module.end() : by_module.find(owner_of(*source));
    homes[source->name] = module != by_module.end() ? module->second : stage;
  }
  return homes;
}

}  // namespace headrace::pipeline
