#include "headrace/pipeline/compiled/planner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "headrace/codegen/kernels.h"
#include "headrace/compile/decompose.h"
#include "headrace/compile/partition.h"
#include "headrace/graph/cost.h"
#include "headrace/graph/timing.h"
#include "headrace/pipeline/planner.h"

namespace headrace::pipeline {
namespace {

using compile::Section;
using compile::Sections;

// The stages as `Variant` will compile them, for the bytes that they hold.
std::vector<Sections> as_compiled(graph::Capture capture, const graph::Cut& cut) {
  const bool fuses = codegen::can_build_kernels();
  if (fuses) compile::decompose(capture.graph);
  return compile::partition(capture, cut, fuses);
}

std::vector<std::string> parameters_of(const graph::Capture& capture, const Sections& sections) {
  std::vector<std::string> names;
  for (const size_t index : sections[compile::kForward].sources) {
    const graph::Source& source = capture.sources[index];
    if (source.is_parameter && source.kind == graph::Source::Kind::state)
      names.push_back(source.name);
  }
  return names;
}

class Surveyor {
 public:
  explicit Surveyor(const graph::Capture& capture)
      : capture_(capture), times_(capture.graph.nodes.size()) {}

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
    for (const graph::NodeId id : section.nodes) {
      if (times_[id] == 0) times_[id] = graph::measured_cost(graph, graph.nodes[id]);
      time += times_[id];
    }
    for (const compile::Edge& edge : section.receives) {
      for (const graph::ValueId value : edge.values)
        time += with_messages ? graph::transfer_cost(graph.type(value)) : 0;
    }
    return time;
  }

  const graph::Capture& capture_;
  std::vector<double> times_;  // by node, once measured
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
