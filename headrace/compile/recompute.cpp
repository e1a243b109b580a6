#include "headrace/compile/recompute.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <utility>

namespace headrace::compile {
namespace {

using graph::kNoNode;
using graph::Node;
using graph::NodeId;
using graph::ValueId;

std::vector<Circumstances> circumstances_of(const graph::Capture& capture,
                                            const std::vector<Place>& places, size_t late,
                                            const std::set<ValueId>& results) {
  const graph::Graph& graph = capture.graph;
  const bool in_backward = late == kWeightGradient;
  std::vector<Circumstances> values(graph.values.size());
  for (const graph::Source& source : capture.sources) {
    values[source.value] = {
        .is_free = outlives_call(source),
        .arrives_late = source.kind == graph::Source::Kind::cotangent && !in_backward};
  }
  for (size_t id = 0; id < values.size(); ++id)
    values[id].is_free |= graph.values[id].is_weight_cast;
  for (const ValueId result : results) values[result].leaves = true;
  // I can add to a gradient as well as W can, and F cannot.
  for (const graph::Term& term : capture.gradients) values[term.ref.value].leaves |= !in_backward;
  for (size_t id = 0; id < places.size(); ++id) {
    if (!places[id].is_staged) continue;
    for (const ValueId input : graph.nodes[id].inputs()) {
      const NodeId from = graph.values[input].producer;
      if (from == kNoNode || places[from].stage == places[id].stage) continue;
      values[input].leaves = true;
      values[input].arrives_late |= !in_backward && places[from].stage > places[id].stage;
    }
  }
  return values;
}

class Rewriter {
 public:
  Rewriter(graph::Graph& graph, std::vector<Place> places, size_t late)
      : graph_(graph),
        places_(std::move(places)),
        late_(late),
        runs_twice_(places_.size()),
        is_kept_(graph.values.size()),
        order_(places_.size()) {
    for (const graph::Value& value : graph.values) producers_.push_back(value.producer);
    std::iota(order_.begin(), order_.end(), 0);
  }

  void adopt(const Division& division, int stage) {
    for (const NodeId id : division.early) {
      runs_twice_[id] = std::ranges::binary_search(division.late, id);
      if (places_[id].pass == late_) hoist(id);
    }
    for (const ValueId value : division.kept) {
      if (is_made_in(value, stage)) is_kept_[value] = true;
    }
  }

  std::vector<Place> finish() && {
    old_ = std::exchange(graph_.nodes, {});
    std::vector<NodeId> ids(old_.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::stable_sort(ids, {}, [&](NodeId id) { return order_[id]; });
    for (const NodeId id : ids) {
      const bool is_late = places_[id].is_staged && places_[id].pass == late_;
      if (is_late) {
        for (const NodeId needed : missing_for(id)) add_copy(needed);
      }
      Node node = runs_twice_[id] ? old_[id] : std::move(old_[id]);
      if (is_late) read_copies(node, places_[id].stage);
      add(std::move(node), places_[id]);
    }
    return std::move(new_places_);
  }

 private:
  // It goes right after its last input, whose kernel it can then join.
  void hoist(NodeId id) {
    Node& node = graph_.nodes[id];
    places_[id].pass = late_ - 1;
    node.backward = places_[id].pass != kForward;
    order_[id] = -1;
    for (const ValueId input : node.inputs()) {
      if (producers_[input] != kNoNode)
        order_[id] = std::max(order_[id], order_[producers_[input]]);
    }
  }

  [[nodiscard]] bool is_made_in(ValueId value, int stage) const {
    return value != graph::kBlank && producers_[value] != kNoNode &&
           places_[producers_[value]].stage == stage;
  }

  [[nodiscard]] bool is_remade(ValueId value, int stage) const {
    return is_made_in(value, stage) && runs_twice_[producers_[value]] && !is_kept_[value];
  }

  // A copy comes just before its first reader, so that its result is not held for long.
  [[nodiscard]] std::set<NodeId> missing_for(NodeId reader) const {
    std::set<NodeId> missing;
    for (std::vector<NodeId> open{reader}; !open.empty();) {
      const NodeId id = open.back();
      open.pop_back();
      for (const ValueId input : old_[id].inputs()) {
        if (!is_remade(input, places_[reader].stage) || copies_.contains(input)) continue;
        if (missing.insert(producers_[input]).second) open.push_back(producers_[input]);
      }
    }
    return missing;
  }

  void read_copies(Node& node, int stage) const {
    for (graph::Argument& argument : node.arguments) {
      for (graph::Ref& ref : argument.refs) {
        if (is_remade(ref.value, stage)) ref.value = copies_.at(ref.value);
      }
    }
  }

  void add_copy(NodeId id) {
    Node node = old_[id];
    node.backward = true;
    read_copies(node, places_[id].stage);
    std::map<ValueId, ValueId> renamed;
    for (const ValueId output : node.outputs()) {
      renamed[output] = copies_[output] = graph_.add_value(graph::TensorType(graph_.type(output)));
    }
    node.rename(renamed);
    add(std::move(node), {.stage = places_[id].stage, .pass = late_});
  }

  void add(Node node, const Place& place) {
    graph_.add_node(std::move(node));
    new_places_.push_back(place);
  }

  graph::Graph& graph_;
  std::vector<Place> places_;
  size_t late_;
  // By the numbers that nodes and values had before.
  std::vector<bool> runs_twice_;
  std::vector<bool> is_kept_;
  std::vector<NodeId> order_;
  std::vector<NodeId> producers_;
  std::vector<Node> old_;
  std::unordered_map<ValueId, ValueId> copies_;
  std::vector<Place> new_places_;
};

}  // namespace

bool outlives_call(const graph::Source& source) {
  return source.kind == graph::Source::Kind::state || source.kind == graph::Source::Kind::constant;
}

void recompute(graph::Capture& capture, std::vector<Place>& places, size_t late,
               const std::set<ValueId>& results, const Recomputation& recomputation) {
  std::map<int, Boundary> boundaries;
  for (NodeId id = 0; id < std::ssize(places); ++id) {
    const Place& place = places[id];
    if (place.is_staged && place.pass == late) boundaries[place.stage].late.push_back(id);
    if (place.is_staged && place.pass == late - 1) boundaries[place.stage].early.push_back(id);
  }
  const std::vector<Circumstances> values = circumstances_of(capture, places, late, results);
  Rewriter rewriter(capture.graph, std::move(places), late);
  std::erase_if(boundaries, [](const auto& entry) { return entry.second.late.empty(); });
  std::vector<Division> divisions(boundaries.size());
  at::parallel_for(0, std::ssize(divisions), 1, [&](int64_t begin, int64_t end) {
    auto boundary = std::next(boundaries.begin(), begin);
    for (int64_t i = begin; i < end; ++i)
      divisions[i] = min_cut(capture.graph, boundary++->second, values, recomputation);
  });
  auto division = divisions.begin();
  for (const auto& [stage, boundary] : boundaries) rewriter.adopt(*division++, stage);
  places = std::move(rewriter).finish();
}

}  // namespace headrace::compile
