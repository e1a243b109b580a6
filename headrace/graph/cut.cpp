#include "headrace/graph/cut.h"

#include <algorithm>
#include <climits>
#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::graph {
namespace {

// Each parameter's name, at the position where the forward pass first reads it, in that order.
std::vector<Mark> first_reads(const Capture& capture) {
  std::unordered_map<ValueId, const Source*> unread;
  for (const Source& source : capture.sources) {
    if (source.is_parameter && source.kind == Source::Kind::state) unread[source.value] = &source;
  }
  std::vector<Mark> reads;
  for (const Node& node : capture.graph.nodes) {
    if (!node.is_forward()) continue;
    for (const ValueId input : node.inputs()) {
      if (const auto source = unread.extract(input)) {
        reads.push_back({.name = source.mapped()->name, .position = node.position});
      }
    }
  }
  std::ranges::stable_sort(reads, {}, &Mark::position);
  return reads;
}

// `starts` holds the position at which each stage after the first begins.
int stage_at(const std::vector<int>& starts, int position) {
  return static_cast<int>(std::ranges::upper_bound(starts, position) - starts.begin());
}

Cut cut_from(const Capture& capture, const std::vector<int>& starts,
             std::vector<std::string> marks = {}) {
  Cut cut{.stages = static_cast<int>(starts.size()) + 1, .marks = std::move(marks)};
  for (const Mark& read : first_reads(capture)) {
    cut.parameters[read.name] = stage_at(starts, read.position);
  }
  return cut;
}

bool moves_parameter(const Capture& capture, const Node& node) {
  if (!dispatch::is_move(node.op)) return false;
  const ValueId value = node.operand(0)->value;
  return value != kBlank && capture.graph.producer(value) == nullptr &&
         capture.source_of(value).is_parameter;
}

std::vector<int> possible_starts(const Capture& capture) {
  // An operator on shards first moves its operands, such as a bias, and no cut may part it from
  // that.
  std::set<int> after_moves;
  const Node* previous = nullptr;
  for (const Node& node : capture.graph.nodes) {
    if (!node.is_forward()) continue;
    if (previous != nullptr && moves_parameter(capture, *previous))
      after_moves.insert(node.position);
    previous = &node;
  }
  std::vector<int> positions;
  for (const Mark& read : first_reads(capture)) {
    if (positions.empty() ||
        (positions.back() != read.position && !after_moves.contains(read.position)))
      positions.push_back(read.position);
  }
  if (!positions.empty()) positions.erase(positions.begin());
  return positions;
}

std::vector<int> starts_in(const Capture& capture, const Cut& cut) {
  std::vector<int> starts;
  for (const Mark& mark : capture.marks) {
    if (starts.size() < cut.marks.size() && mark.name == cut.marks[starts.size()]) {
      starts.push_back(mark.position);
    }
  }
  if (std::ssize(starts) == cut.stages - 1) return starts;
  starts.clear();
  for (const Mark& read : first_reads(capture)) {
    const auto known = cut.parameters.find(read.name);
    while (known != cut.parameters.end() && std::ssize(starts) < known->second) {
      starts.push_back(read.position);
    }
  }
  starts.resize(cut.stages - 1, INT_MAX);
  return starts;
}

std::optional<int> start_of_submodule(const Capture& capture, const std::string& name) {
  const auto mark = std::ranges::find(capture.marks, name, &Mark::name);
  if (mark != capture.marks.end()) return mark->position;
  for (const Mark& read : first_reads(capture)) {
    if (read.name.starts_with(name + '.')) return read.position;
  }
  return std::nullopt;
}

bool are_nested(const std::string& left, const std::string& right) {
  return (left + '.').starts_with(right + '.') || (right + '.').starts_with(left + '.');
}

}  // namespace

Cut cut_at_markers(const Capture& capture) {
  std::vector<int> starts;
  for (const Mark& mark : capture.marks) {
    if (mark.name.empty()) starts.push_back(mark.position);
  }
  return cut_from(capture, starts, std::vector<std::string>(starts.size()));
}

Cut cut_at_submodules(const Capture& capture, const std::vector<std::string>& names) {
  std::multimap<std::pair<int, ptrdiff_t>, std::string> ordered;  // by start, and then by mark
  for (const std::string& name : names) {
    const std::optional<int> start = start_of_submodule(capture, name);
    if (!start) {
      fail<ArgumentError>("Pipeline: split names \"", name, "\", but the model never calls it or ",
                          "reads a parameter of it. Name a submodule that its forward pass uses.");
    }
    if (*start == 0) continue;  // the first stage needs no name, but may have one
    const auto mark = std::ranges::find(capture.marks, name, &Mark::name);
    ordered.emplace(std::pair(*start, mark - capture.marks.begin()), name);
  }
  std::vector<int> starts;
  std::vector<std::string> marks;
  for (const auto& [place, name] : ordered) {
    const int start = place.first;
    // A layer that only views its input, such as Flatten, may still have a stage to itself.
    if (!starts.empty() && starts.back() == start && are_nested(name, marks.back())) {
      fail<ArgumentError>("Pipeline: \"", marks.back(), "\" and \"", name, "\" begin at the same ",
                          "place, so a stage would be empty. Leave one of them out of split.");
    }
    starts.push_back(start);
    marks.push_back(name);
  }
  return cut_from(capture, starts, std::move(marks));
}

size_t count_layers(const Capture& capture) { return possible_starts(capture).size() + 1; }

Cut cut_at_layers(const Capture& capture, const std::vector<size_t>& layers) {
  const std::vector<int> possible = possible_starts(capture);
  std::vector<int> starts;
  starts.reserve(layers.size());
  for (const size_t layer : layers) starts.push_back(possible[layer - 1]);
  return cut_from(capture, starts);
}

std::vector<double> crossing_bytes(const Capture& capture) {
  const Graph& graph = capture.graph;
  const std::vector<int> starts = possible_starts(capture);
  std::vector<int> last_read(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (node.backward) continue;
    for (const ValueId input : node.inputs()) last_read[input] = stage_at(starts, node.position);
  }
  std::vector<double> bytes(starts.size() + 1);
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    const Node* producer = graph.producer(value);
    if (producer == nullptr || producer->backward) continue;
    for (int run = stage_at(starts, producer->position) + 1; run <= last_read[value]; ++run) {
      bytes[run] += static_cast<double>(graph.type(value).extent_bytes());
    }
  }
  return bytes;
}

std::vector<int> assign_stages(const Capture& capture, const Cut& cut) {
  const Graph& graph = capture.graph;
  const std::vector<int> starts = starts_in(capture, cut);
  std::vector<int> stages;
  stages.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    // The position is a hint, and the flow of values and gradients is the rule.
    int stage = stage_at(starts, node.position);
    for (const ValueId input : node.inputs()) {
      const NodeId producer = graph.values[input].producer;
      if (producer == kNoNode) continue;
      if (!node.backward) stage = std::max(stage, stages[producer]);
      if (graph.nodes[producer].backward) stage = std::min(stage, stages[producer]);
    }
    stages.push_back(stage);
  }
  return stages;
}

}  // namespace headrace::graph
