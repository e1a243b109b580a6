#include "headrace/compile/partition.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "headrace/compile/fusion.h"
#include "headrace/graph/passes.h"

namespace headrace::compile {
namespace {

using graph::kNoNode;
using graph::Node;
using graph::NodeId;
using graph::ValueId;

std::vector<ValueRole> roles_of(const graph::Capture& capture, const std::vector<Place>& places,
                                size_t late, const std::set<ValueId>& results) {
  const graph::Graph& graph = capture.graph;
  const bool in_backward = late == kWeightGradient;
  std::vector<ValueRole> values(graph.values.size());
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
    node.backward = node.is_recomputed = true;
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
               const std::set<ValueId>& results,
               c10::function_ref<Recomputation(int stage)> recomputation) {
  std::map<int, Boundary> boundaries;
  for (NodeId id = 0; id < std::ssize(places); ++id) {
    const Place& place = places[id];
    if (place.is_staged && place.pass == late) boundaries[place.stage].late.push_back(id);
    if (place.is_staged && place.pass == late - 1) boundaries[place.stage].early.push_back(id);
  }
  const std::vector<ValueRole> values = roles_of(capture, places, late, results);
  Rewriter rewriter(capture.graph, std::move(places), late);
  std::erase_if(boundaries, [](const auto& entry) { return entry.second.late.empty(); });
  std::vector<Division> divisions(boundaries.size());
  at::parallel_for(0, std::ssize(divisions), 1, [&](int64_t begin, int64_t end) {
    auto boundary = std::next(boundaries.begin(), begin);
    for (int64_t i = begin; i < end; ++i, ++boundary)
      divisions[i] =
          min_cut(capture.graph, boundary->second, values, recomputation(boundary->first));
  });
  auto division = divisions.begin();
  for (const auto& [stage, boundary] : boundaries) rewriter.adopt(*division++, stage);
  places = std::move(rewriter).finish();
}

namespace {

using graph::kNoNode;
using graph::Node;

class Partitioner {
 public:
  /// At first the whole backward pass is I.
  Partitioner(const graph::Capture& capture, const graph::Cut& cut)
      : capture_(capture), graph_(capture.graph), stages_(cut.stages) {
    for (size_t i = 0; i < capture.sources.size(); ++i) source_[capture.sources[i].value] = i;
    for (const int stage : graph::assign_stages(capture, cut)) {
      const bool backward = graph_.nodes[places_.size()].backward;
      places_.push_back({.stage = stage, .pass = backward ? kInputGradient : kForward});
    }
    find_results();
  }

  /// `capture` is the one that it was made with.
  void cut_before(size_t pass, graph::Capture& capture,
                  c10::function_ref<Recomputation(int stage)> recomputation) {
    recompute(capture, places_, pass, results_, recomputation);
    find_results();
  }

  // W takes the unbranched chains that end in a gradient. All else in the backward pass is on the
  // way to another stage or to several gradients, and makes up I. So do the values that are
  // computed again, from `first_remade` on, since I's kernels read what they are made from.
  // A lone stage has no bubble for W to fill, and would only hold its operands for longer.
  void split_backward(size_t first_remade, const std::vector<double>& budgets = {}) {
    if (stages_.size() == 1) return;
    std::vector<bool> in_input_gradient = near_deferred_work();
    std::vector<NodeId> reader(graph_.nodes.size(), kNoNode);
    const auto is_remade = [&](ValueId value) {
      return std::cmp_greater_equal(value, first_remade);
    };
    for (NodeId id = static_cast<NodeId>(graph_.nodes.size()) - 1; id >= 0; --id) {
      const Node& node = graph_.nodes[id];
      if (!places_[id].is_staged || !node.backward) continue;
      // Collectives keep their order.
      if (node.has_effect || (!budgets.empty() && budgets[places_[id].stage] < 1) ||
          std::ranges::any_of(node.outputs(), is_remade))
        in_input_gradient[id] = true;
      places_[id].pass = in_input_gradient[id] ? kInputGradient : kWeightGradient;
      for (const ValueId input : node.inputs()) {
        const NodeId from = producer(input);
        if (from == kNoNode) continue;
        const bool branches = reader[from] != kNoNode && reader[from] != id;
        if (in_input_gradient[id] || branches || places_[from].stage != places_[id].stage) {
          in_input_gradient[from] = true;
        }
        reader[from] = id;
      }
    }
    fuse_into_input_gradient();
  }

  std::vector<Sections> run() && {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (places_[id].is_staged) section_of(id).nodes.push_back(id);
    }
    for (const ValueId value : results_) section_of(producer(value)).results.push_back(value);
    for (const graph::Term& term : capture_.gradients) section_for(term).terms.push_back(term);
    for (int stage = 0; stage < std::ssize(stages_); ++stage) connect(stage);
    for (const auto& [route, values] : edges_) {
      const auto [pass, from, to] = route;
      stages_[from][pass].sends.push_back({.stage = to, .values = values});
      stages_[to][pass].receives.push_back({.stage = from, .values = values});
    }
    for (Sections& sections : stages_) count_held_bytes(sections);
    return std::move(stages_);
  }

 private:
  [[nodiscard]] NodeId producer(ValueId value) const { return graph_.values[value].producer; }
  Section& section_of(NodeId id) { return stages_[places_[id].stage][places_[id].pass]; }

  // The pointwise start of a chain, and a sum of that, join the kernel in I that reads the same
  // values. So a norm's backward is one pass over them.
  void fuse_into_input_gradient() {
    std::vector<bool> has_moved(graph_.nodes.size());
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (!places_[id].is_staged || places_[id].pass != kWeightGradient) continue;
      const Node& node = graph_.nodes[id];
      bool is_ready = true;
      bool sums_moved = false;
      for (const ValueId input : node.inputs()) {
        if (producer(input) == kNoNode) continue;
        is_ready &= places_[producer(input)].pass != kWeightGradient;
        sums_moved |= has_moved[producer(input)] && node.name() == "aten::sum";
      }
      has_moved[id] = is_ready && (sums_moved || fuses_cheaply(formula_of(graph_, node)));
      if (has_moved[id]) places_[id].pass = kInputGradient;
    }
  }

  // The nodes that share an activation with deferred ones, as a weight's gradient does, and those
  // that share one with these, as its bias's does. In W they would hold what deferring spares.
  [[nodiscard]] std::vector<bool> near_deferred_work() const {
    std::vector<bool> is_near;
    is_near.reserve(graph_.nodes.size());
    for (const Node& node : graph_.nodes) is_near.push_back(node.is_deferred);
    for (int hop = 0; hop < 2; ++hop) {
      std::vector<bool> is_spared(graph_.values.size());
      for (size_t id = 0; id < is_near.size(); ++id) {
        if (!is_near[id]) continue;
        const Node& node = graph_.nodes[id];
        for (const ValueId value : node.inputs()) is_spared[value] = is_activation(value);
        for (const ValueId value : node.outputs())
          is_spared[value] = node.is_deferred && is_activation(value);
      }
      for (size_t id = 0; id < is_near.size(); ++id) {
        const graph::ValueIds inputs = graph_.nodes[id].inputs();
        is_near[id] =
            is_near[id] || std::ranges::any_of(inputs, [&](ValueId v) { return is_spared[v]; });
      }
    }
    return is_near;
  }

  [[nodiscard]] bool is_activation(ValueId value) const {
    return graph_.values[value].depends_on_batch;
  }

  Section& section_for(const graph::Term& term) {
    const NodeId id = producer(term.ref.value);
    if (id == kNoNode) return stages_.back()[kInputGradient];
    return stages_[places_[id].stage][std::max(places_[id].pass, kInputGradient)];
  }

  void find_results() {
    const std::vector<bool> live = graph::live_nodes(capture_);
    for (size_t id = 0; id < live.size(); ++id) places_[id].is_staged = live[id];
    results_.clear();
    std::vector<ValueId> chained;
    for (const graph::Update& update : capture_.updates) {
      results_.insert(update.ref.value);
      if (update.chained) chained.push_back(capture_.sources[update.source].value);
    }
    for (const graph::Output& output : capture_.outputs) results_.insert(output.ref.value);
    results_.insert(capture_.kept.begin(), capture_.kept.end());
    const std::vector<bool> continues_chain = graph_.descendants(chained);
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const graph::ValueIds inputs = graph_.nodes[id].inputs();
      if (places_[id].is_staged &&
          std::ranges::any_of(inputs, [&](ValueId v) { return continues_chain[v]; })) {
        places_[id].is_staged = false;
        results_.insert(inputs.begin(), inputs.end());
      }
    }
    std::erase_if(results_, [&](ValueId value) {
      return producer(value) == kNoNode || !places_[producer(value)].is_staged;
    });
  }

  // A value travels directly from the stage that makes it to each one that reads it.
  void connect(int stage) {
    std::set<ValueId> present;
    for (Section& section : stages_[stage]) {
      const auto need = [&](ValueId value) {
        const NodeId from = producer(value);
        if ((from != kNoNode && places_[from].stage == stage) || !present.insert(value).second)
          return;
        if (from == kNoNode) {
          section.sources.push_back(source_.at(value));
        } else {
          const size_t pass = places_[from].stage < stage ? kForward : kInputGradient;
          edges_[{pass, places_[from].stage, stage}].push_back(value);
        }
      };
      for (const NodeId id : section.nodes) std::ranges::for_each(graph_.nodes[id].inputs(), need);
      for (const graph::Term& term : section.terms) need(term.ref.value);
    }
  }

  // Going backwards, a value is held from its last read to the pass that gives it to the stage.
  void count_held_bytes(Sections& sections) const {
    std::set<ValueId> held;
    for (size_t pass = kWeightGradient; pass > kForward; --pass) {
      const Section& section = sections[pass];
      for (const graph::Term& term : section.terms) held.insert(term.ref.value);
      for (const Edge& edge : section.sends) held.insert(edge.values.begin(), edge.values.end());
      for (const NodeId id : std::views::reverse(section.nodes)) {
        for (const ValueId output : graph_.nodes[id].outputs()) held.erase(output);
        for (const ValueId input : graph_.nodes[id].inputs()) held.insert(input);
      }
      for (const Edge& edge : section.receives) {
        for (const ValueId value : edge.values) held.erase(value);
      }
      for (const ValueId value : held) {
        if (is_held_after(pass - 1, value)) {
          sections[pass - 1].held_bytes += bytes_held(graph_.type(value));
        }
      }
    }
  }

  [[nodiscard]] bool is_held_after(size_t pass, ValueId value) const {
    if (producer(value) != kNoNode) return !graph_.values[value].is_weight_cast;
    const graph::Source& source = capture_.sources[source_.at(value)];
    if (source.kind == graph::Source::Kind::cotangent) return pass != kForward;
    return !outlives_call(source);
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  std::vector<Place> places_;
  std::vector<Sections> stages_;
  std::unordered_map<ValueId, size_t> source_;
  std::set<ValueId> results_;
  std::map<std::tuple<size_t, int, int>, std::vector<ValueId>> edges_;  // by pass, from and to
};

}  // namespace

std::vector<Sections> partition(const graph::Capture& capture, const graph::Cut& cut) {
  Partitioner partitioner(capture, cut);
  partitioner.split_backward(capture.graph.values.size());
  return std::move(partitioner).run();
}

std::vector<Sections> partition_with_min_cut(graph::Capture& capture, const graph::Cut& cut,
                                             const std::vector<double>& budgets) {
  Partitioner partitioner(capture, cut);
  const size_t captured = capture.graph.values.size();
  partitioner.cut_before(kInputGradient, capture, [&](int stage) {
    return Recomputation{.budget = budgets.empty() ? 1 : budgets[stage], .in_flight = cut.stages};
  });
  partitioner.split_backward(captured, budgets);
  // In W it would cost a pass over memory.
  partitioner.cut_before(kWeightGradient, capture,
                         [](int /*stage*/) { return Recomputation{.writes_again = false}; });
  return std::move(partitioner).run();
}

void recompute_in_backward(graph::Capture& capture, const Recomputation& recomputation) {
  Partitioner(capture, {}).cut_before(kInputGradient, capture, [&](int /*stage*/) {
    return recomputation;
  });
}

}  // namespace headrace::compile
