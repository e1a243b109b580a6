#include "headrace/pipeline/compiled/planner.h"

#include <utility>

#include "headrace/compile/partition.h"
#include "headrace/graph/cost.h"
#include "headrace/pipeline/planner.h"

namespace headrace::pipeline {
namespace {

using compile::Section;
using compile::Sections;

double section_cost(const graph::Graph& graph, const Section& section) {
  double cost = 0;
  for (const graph::NodeId id : section.nodes) cost += graph::cost_of(graph, graph.nodes[id]);
  for (const compile::Edge& edge : section.receives) {
    for (const graph::ValueId value : edge.values) cost += graph::transfer_cost(graph.type(value));
  }
  return cost;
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

// A capture for evaluation has no backward pass, but the plan must suit training too.
Outline outline_of(const graph::Capture& capture, const graph::Cut& cut) {
  Outline outline{.costs = {.latency = graph::kMessageLatency}};
  for (const Sections& sections : compile::partition(capture, cut)) {
    const auto cost = [&](size_t pass) {
      return section_cost(capture.graph, sections[capture.gradients.empty() ? 0 : pass]);
    };
    outline.costs.stages.push_back({.forward = cost(compile::kForward),
                                    .input_gradient = cost(compile::kInputGradient),
                                    .weight_gradient = cost(compile::kWeightGradient)});
    outline.parameters.push_back(parameters_of(capture, sections));
  }
  return outline;
}

}  // namespace

CompiledLayout make_layout(const graph::Capture& capture, const Settings& settings) {
  graph::Cut given = settings.split.empty() ? graph::cut_at_markers(capture)
                                            : graph::cut_at_submodules(capture, settings.split);
  if (given.stages > 1 || !settings.split.empty()) {
    Plan plan = plan_given_cut(outline_of(capture, given), settings);
    return {.cut = std::move(given), .plan = std::move(plan)};
  }
  Plan plan = plan_best_cut(
      [&](int stages) { return outline_of(capture, graph::cut_by_cost(capture, stages)); },
      {.count = graph::most_stages(capture),
       .one_per = "layer with parameters",
       .to_get_more = "mark the cuts with pipe_split()"},
      settings);
  return {.cut = graph::cut_by_cost(capture, static_cast<int>(plan.stages.size())),
          .plan = std::move(plan)};
}

}  // namespace headrace::pipeline
