#include "headrace/pipeline/compiled/planner.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "headrace/compile/decompose.h"
#include "headrace/compile/node_times.h"
#include "headrace/compile/partition.h"
#include "headrace/graph/cost.h"
#include "headrace/pipeline/planner.h"

namespace headrace::pipeline {
namespace {

using compile::Section;
using compile::Sections;

// The stages as `Variant` will compile them, for the bytes that they hold.
std::vector<Sections> as_compiled(graph::Capture capture, const graph::Cut& cut) {
  compile::decompose(capture.graph);
  return compile::partition_with_min_cut(capture, cut);
}

std::vector<std::string> parameters_of(const graph::Capture& capture, const Sections& sections) {
  std::vector<std::string> names;
  std::set<graph::ValueId> seen;
  for (const Section& section : sections) {
    for (const graph::NodeId id : section.nodes) {
      if (!capture.graph.nodes[id].is_forward()) continue;
      for (const graph::ValueId input : capture.graph.nodes[id].inputs()) {
        if (capture.graph.producer(input) != nullptr || !seen.insert(input).second) continue;
        const graph::Source& source = capture.source_of(input);
        if (source.is_parameter && source.kind == graph::Source::Kind::state)
          names.push_back(source.name);
      }
    }
  }
  return names;
}

class Surveyor {
 public:
  explicit Surveyor(const graph::Capture& capture)
      : capture_(capture), times_(compile::node_times(capture)) {}

  Outline outline(const graph::Cut& cut, bool with_messages = true) {
    Outline outline{.costs = {.latency = graph::kMessageLatency}};
    const std::vector<Sections> compiled = as_compiled(capture_, cut);
    // The times leave out what is computed again, since that stays inside kernels.
    for (const Sections& sections : compile::partition(capture_, cut)) {
      // A capture for evaluation has no backward pass, but the plan must suit training too.
      const auto time = [&](size_t pass) {
        return time_of(sections[capture_.gradients.empty() ? 0 : pass], with_messages);
      };
      const Sections& held = compiled[outline.stages.size()];
      const int64_t saved = held[compile::kForward].held_bytes;
      const auto kept = static_cast<double>(held[compile::kInputGradient].held_bytes);
      const double memory = std::max(static_cast<double>(saved), kept);
      outline.costs.stages.push_back({.forward = time(compile::kForward),
                                      .input_gradient = time(compile::kInputGradient),
                                      .weight_gradient = time(compile::kWeightGradient),
                                      .memory = memory,
                                      .kept_for_w = kept < memory ? kept / memory : 1});
      outline.stages.push_back(
          {.parameters = parameters_of(capture_, sections), .saved_bytes = saved});
    }
    return outline;
  }

  schedule::Layers layers() {
    std::vector<size_t> everywhere(graph::count_layers(capture_) - 1);
    std::iota(everywhere.begin(), everywhere.end(), 1);
    return {
        .costs = outline(graph::cut_at_layers(capture_, everywhere), /*with_messages=*/false).costs,
        .cut_costs = graph::crossing_costs(capture_)};
  }

 private:
  double time_of(const Section& section, bool with_messages) {
    const graph::Graph& graph = capture_.graph;
    double time = 0;
    for (const graph::NodeId id : section.nodes) time += times_[id];
    for (const compile::Edge& edge : section.receives) {
      for (const graph::ValueId value : edge.values)
        time += with_messages ? graph::transfer_cost(graph.type(value)) : 0;
    }
    return time;
  }

  const graph::Capture& capture_;
  std::vector<double> times_;  // by node
};

}  // namespace

CompiledLayout make_layout(const graph::Capture& capture, const Settings& settings) {
  Surveyor surveyor(capture);
  graph::Cut given = settings.split.empty() ? graph::cut_at_markers(capture)
                                            : graph::cut_at_submodules(capture, settings.split);
  if (given.stages > 1 || !settings.split.empty()) {
    Plan plan = plan_given_cut(surveyor.outline(given), settings);
    return {.cut = std::move(given), .plan = std::move(plan)};
  }
  ChosenCut chosen = choose_cut(
      surveyor.layers(),
      [&](const std::vector<size_t>& cuts) {
        return surveyor.outline(graph::cut_at_layers(capture, cuts));
      },
      {.layer = "layer with parameters", .to_get_more = "mark the cuts with pipe_split()"},
      settings);
  return {.cut = graph::cut_at_layers(capture, chosen.cuts), .plan = std::move(chosen.plan)};
}

}  // namespace headrace::pipeline
