#include "headrace/pipeline/planner.h"

#include <utility>

#include "headrace/base/error.h"
#include "headrace/compile/partition.h"
#include "headrace/graph/cost.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/simulate.h"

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

// A capture for evaluation has no backward pass, but the plan must suit training too.
schedule::Costs costs_of(const graph::Capture& capture, const std::vector<Sections>& stages,
                         int ranks) {
  schedule::Costs costs{.latency = graph::kMessageLatency};
  for (const Sections& sections : stages) {
    const auto cost = [&](size_t pass) {
      return section_cost(capture.graph, sections[capture.gradients.empty() ? 0 : pass]);
    };
    costs.stages.push_back({.forward = cost(compile::kForward),
                            .input_gradient = cost(compile::kInputGradient),
                            .weight_gradient = cost(compile::kWeightGradient),
                            .memory = ranks / static_cast<double>(stages.size())});
  }
  return costs;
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

// Returns the estimated step time too.
std::pair<Layout, double> lay_out(const graph::Capture& capture, const Settings& settings,
                                  graph::Cut cut) {
  const std::vector<Sections> stages = compile::partition(capture, cut);
  const schedule::Costs costs = costs_of(capture, stages, settings.ranks);
  Plan plan{.schedule = settings.schedule ? *settings.schedule
                                          : schedule::choose(settings.ranks, settings.microbatches,
                                                             costs, settings.memory)};
  const schedule::Timeline timeline = schedule::simulate(plan.schedule, costs);
  plan.bubble = timeline.bubble();
  const double work = timeline.work * settings.ranks / settings.microbatches;
  for (int i = 0; i < cut.stages; ++i) {
    const schedule::StageCost& cost = costs.stages[i];
    const double own = cost.time(Pass::forward) + cost.time(Pass::backward);
    plan.stages.push_back({.rank = plan.schedule.rank_of(i),
                           .parameters = parameters_of(capture, stages[i]),
                           .share = work > 0 ? own / work : 0});
  }
  return {{.cut = std::move(cut), .plan = std::move(plan)}, timeline.step};
}

std::string stages_wanted(const Settings& settings) {
  const std::string ranks = counted(settings.ranks, "rank");
  if (!settings.schedule)
    return concat("a pipeline of ", ranks, " needs at least ", settings.ranks);
  return concat("the schedule \"", settings.schedule->name(), "\" on ", ranks, " needs ",
                settings.schedule->stages());
}

void check_given_cut(const graph::Cut& cut, const Settings& settings) {
  if (settings.schedule ? cut.stages == settings.schedule->stages()
                        : cut.stages >= settings.ranks) {
    return;
  }
  fail<ArgumentError>(
      "Pipeline: ", settings.split.empty() ? "the pipe_split() markers give " : "split gives ",
      counted(cut.stages, "stage"), ", but ", stages_wanted(settings),
      ". Change the cuts or the ranks",
      settings.schedule ? ", or use the schedule \"auto\"." : ".");
}

}  // namespace

Layout make_layout(const graph::Capture& capture, const Settings& settings) {
  graph::Cut given = settings.split.empty() ? graph::cut_at_markers(capture)
                                            : graph::cut_at_submodules(capture, settings.split);
  if (given.stages > 1 || !settings.split.empty()) {
    check_given_cut(given, settings);
    return lay_out(capture, settings, std::move(given)).first;
  }
  const int most = graph::most_stages(capture);
  const int stages = settings.schedule ? settings.schedule->stages() : settings.ranks;
  if (stages > most) {
    fail<ArgumentError>("Pipeline: the model can give at most ", counted(most, "stage"),
                        ", one per layer with parameters, but ", stages_wanted(settings),
                        ". Use fewer ranks, or mark the cuts with pipe_split().");
  }
  auto best = lay_out(capture, settings, graph::cut_by_cost(capture, stages));
  if (!settings.schedule && stages > 1 && 2 * stages <= most) {
    auto finer = lay_out(capture, settings, graph::cut_by_cost(capture, 2 * stages));
    if (finer.second < best.second) best = std::move(finer);
  }
  return std::move(best.first);
}

}  // namespace headrace::pipeline
