#include "headrace/plan/graph_planner.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/base/progress.h"
#include "headrace/compile/decompose.h"

namespace headrace::plan {
namespace {

using compile::Section;
using compile::Sections;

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

class GraphCosts {
 public:
  GraphCosts(const graph::Capture& capture, const Rates& rates)
      : capture_(capture), rates_(rates), decomposed_(capture), times_(node_times(capture, rates)) {
    compile::decompose(decomposed_.graph);
  }

  Outline outline(const graph::Cut& cut, bool with_messages = true) {
    Progress::note(concat("trying ", counted(cut.stages, "stage")));
    Outline outline;
    // As `Variant` will compile them, for the bytes that they hold.
    graph::Capture rewritten = decomposed_;
    const std::vector<Sections> compiled = compile::partition_with_min_cut(rewritten, cut);
    double receiving = 0;
    // The times leave out what is computed again, since that stays inside kernels.
    for (const Sections& sections : compile::partition(capture_, cut)) {
      // A capture for evaluation has no backward pass, but the plan must suit training too.
      const auto time = [&](size_t pass) {
        const Section& section = sections[capture_.gradients.empty() ? 0 : pass];
        const double messages = receiving_time(capture_.graph, section, rates_);
        receiving += messages;
        double sum = with_messages && !rates_.overlaps ? messages : 0;
        for (const graph::NodeId id : section.nodes) sum += times_[id];
        return sum;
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
    outline.costs.latency = latency_of(receiving, outline.stages.size(), rates_);
    return outline;
  }

  /// The user's stages if there is a `given` cut.
  FitLayers layers(const std::optional<graph::Cut>& given) {
    std::vector<size_t> everywhere(graph::count_layers(capture_) - 1);
    std::iota(everywhere.begin(), everywhere.end(), 1);
    const Outline all =
        outline(given ? *given : graph::cut_at_layers(capture_, everywhere), given.has_value());
    FitLayers made{.layers = {.costs = all.costs}, .are_stages = given.has_value()};
    made.cut_at = [this, given](const std::vector<size_t>& cuts) {
      return given ? *given : graph::cut_at_layers(capture_, cuts);
    };
    for (const double bytes : given ? std::vector<double>() : graph::crossing_bytes(capture_))
      made.layers.cut_costs.push_back(2 * bytes / rates_.stages.bandwidth);
    if (!given) made.layers.costs.latency = rates_.stages.latency;
    std::unordered_map<std::string, int64_t> bytes;
    for (const graph::Source& source : capture_.sources)
      bytes[source.name] = capture_.graph.type(source.value).extent_bytes();
    for (const StagePlan& layer : all.stages) {
      double& sum = made.parameter_bytes.emplace_back();
      for (const std::string& name : layer.parameters) sum += static_cast<double>(bytes[name]);
    }
    return made;
  }

 private:
  const graph::Capture& capture_;
  const Rates& rates_;
  graph::Capture decomposed_;
  std::vector<double> times_;  // by node
};

std::optional<graph::Cut> given_cut(const graph::Capture& capture, const Constraints& constraints) {
  if (!constraints.split.empty()) return graph::cut_at_submodules(capture, constraints.split);
  graph::Cut cut = graph::cut_at_markers(capture);
  const int wanted = constraints.schedule ? constraints.schedule->stages() : constraints.ranks;
  return cut.stages > 1 || wanted == 1 ? std::optional(std::move(cut)) : std::nullopt;
}

}  // namespace

Trial GraphPlan::trial() const {
  Trial made{cut, plan.schedule};
  for (const StagePlan& stage : plan.stages) made.budgets.push_back(stage.memory_budget);
  return made;
}

GraphPlan plan_graph(const graph::Capture& capture, const Constraints& constraints,
                     const Rates& rates, const std::optional<MemoryLimit>& limit) {
  GraphCosts costs(capture, rates);
  const std::optional<graph::Cut> given = given_cut(capture, constraints);
  std::optional<FitLayers> layers;
  GraphPlan first = [&]() -> GraphPlan {
    if (given) return {*given, plan_given_cut(costs.outline(*given), constraints)};
    layers = costs.layers(std::nullopt);
    ChosenCut chosen = choose_cut(
        layers->layers,
        [&](const std::vector<size_t>& cuts) { return costs.outline(layers->cut_at(cuts)); },
        {.layer = "layer with parameters", .to_get_more = "mark the cuts with pipe_split()"},
        constraints);
    return {layers->cut_at(chosen.cuts), std::move(chosen.plan)};
  }();
  if (!limit) return first;
  const Fit unfitted{first.trial(), limit->predict(first.trial())};
  if (unfitted.peak() <= limit->bytes) return first;
  if (!layers) layers = costs.layers(given);
  for (const StagePlan& stage : first.plan.stages)
    layers->saved_bytes += static_cast<double>(stage.saved_bytes.value_or(0));
  const Trial found = fit_plan(unfitted, *layers, constraints, *limit).trial;
  Constraints settled = constraints;
  settled.schedule = found.schedule;
  GraphPlan fitted{found.cut, plan_given_cut(costs.outline(found.cut), settled)};
  for (size_t i = 0; i < found.budgets.size(); ++i)
    fitted.plan.stages[i].memory_budget = found.budgets[i];
  return fitted;
}

double receiving_time(const graph::Graph& graph, const Section& section, const Rates& rates) {
  double bytes = 0;
  for (const compile::Edge& edge : section.receives) {
    for (const graph::ValueId value : edge.values)
      bytes += static_cast<double>(compile::bytes_held(graph.type(value)));
  }
  return bytes / rates.stages.bandwidth;
}

double latency_of(double receiving, size_t stages, const Rates& rates) {
  const double each = stages > 1 ? receiving / static_cast<double>(2 * (stages - 1)) : 0;
  return rates.stages.latency + (rates.overlaps ? each : 0);
}

}  // namespace headrace::plan
