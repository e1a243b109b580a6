#include "headrace/compile/partition.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "headrace/graph/passes.h"

namespace headrace::compile {
namespace {

using graph::kNoNode;
using graph::Node;

class Partitioner {
 public:
  Partitioner(const graph::Capture& capture, const graph::Cut& cut)
      : capture_(capture),
        graph_(capture.graph),
        stage_(graph::assign_stages(capture, cut)),
        pass_(graph_.nodes.size()),
        staged_(graph::live_nodes(capture)),
        stages_(cut.stages) {
    for (size_t i = 0; i < capture.sources.size(); ++i) source_[capture.sources[i].value] = i;
  }

  std::vector<Sections> run() && {
    find_results();
    assign_passes();
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (staged_[id]) section_of(id).nodes.push_back(id);
    }
    for (const ValueId value : results_) section_of(producer(value)).results.push_back(value);
    for (const graph::Term& term : capture_.gradients) section_for(term).terms.push_back(term);
    for (int stage = 0; stage < std::ssize(stages_); ++stage) connect(stage);
    for (const auto& [route, values] : edges_) {
      const auto [pass, from, to] = route;
      stages_[from][pass].sends.push_back({.stage = to, .values = values});
      stages_[to][pass].receives.push_back({.stage = from, .values = values});
    }
    return std::move(stages_);
  }

 private:
  [[nodiscard]] NodeId producer(ValueId value) const { return graph_.values[value].producer; }
  Section& section_of(NodeId id) { return stages_[stage_[id]][pass_[id]]; }

  Section& section_for(const graph::Term& term) {
    const NodeId id = producer(term.ref.value);
    if (id == kNoNode) return stages_.back()[kInputGradient];
    return stages_[stage_[id]][std::max(pass_[id], kInputGradient)];
  }

  void find_results() {
    std::vector<ValueId> chained;
    for (const graph::Update& update : capture_.updates) {
      results_.insert(update.ref.value);
      if (update.chained) chained.push_back(capture_.sources[update.source].value);
    }
    for (const graph::Output& output : capture_.outputs) {
      results_.insert(output.ref.value);
      for (const ValueId count : output.counts()) results_.insert(count);
    }
    const std::vector<bool> continues_chain = graph_.descendants(chained);
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const std::vector<ValueId> inputs = graph_.nodes[id].inputs();
      if (staged_[id] &&
          std::ranges::any_of(inputs, [&](ValueId v) { return continues_chain[v]; })) {
        staged_[id] = false;
        results_.insert(inputs.begin(), inputs.end());
      }
    }
    std::erase_if(results_, [&](ValueId value) {
      return producer(value) == kNoNode || !staged_[producer(value)];
    });
  }

  // W takes the unbranched chains that end in a gradient. All else in the backward pass is on the
  // way to another stage or to several gradients, and makes up I.
  void assign_passes() {
    std::vector<bool> in_input_gradient(graph_.nodes.size());
    std::vector<NodeId> reader(graph_.nodes.size(), kNoNode);
    for (NodeId id = static_cast<NodeId>(graph_.nodes.size()) - 1; id >= 0; --id) {
      const Node& node = graph_.nodes[id];
      if (!staged_[id] || !node.backward) continue;
      pass_[id] = in_input_gradient[id] ? kInputGradient : kWeightGradient;
      for (const ValueId input : node.inputs()) {
        const NodeId from = producer(input);
        if (from == kNoNode) continue;
        const bool branches = reader[from] != kNoNode && reader[from] != id;
        if (in_input_gradient[id] || branches || stage_[from] != stage_[id]) {
          in_input_gradient[from] = true;
        }
        reader[from] = id;
      }
    }
  }

  // A value travels directly from the stage that makes it to each one that reads it.
  void connect(int stage) {
    std::set<ValueId> present;
    for (Section& section : stages_[stage]) {
      const auto need = [&](ValueId value) {
        const NodeId from = producer(value);
        if ((from != kNoNode && stage_[from] == stage) || !present.insert(value).second) return;
        if (from == kNoNode) {
          section.sources.push_back(source_.at(value));
        } else {
          const size_t pass = stage_[from] < stage ? kForward : kInputGradient;
          edges_[{pass, stage_[from], stage}].push_back(value);
        }
      };
      for (const NodeId id : section.nodes) std::ranges::for_each(graph_.nodes[id].inputs(), need);
      for (const graph::Term& term : section.terms) need(term.ref.value);
    }
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  std::vector<int> stage_;
  std::vector<size_t> pass_;
  std::vector<bool> staged_;
  std::vector<Sections> stages_;
  std::unordered_map<ValueId, size_t> source_;
  std::set<ValueId> results_;
  std::map<std::tuple<size_t, int, int>, std::vector<ValueId>> edges_;  // by pass, from and to
};

}  // namespace

std::vector<Sections> partition(const graph::Capture& capture, const graph::Cut& cut) {
  return Partitioner(capture, cut).run();
}

}  // namespace headrace::compile
