#include "headrace/pipeline/planner.h"

#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/simulate.h"

namespace headrace::pipeline {
namespace {

// Returns the estimated step time too.
std::pair<Plan, double> lay_out(Outline outline, const Settings& settings) {
  schedule::Costs& costs = outline.costs;
  double memory = 0;
  for (const schedule::StageCost& stage : costs.stages) memory += stage.memory;
  for (schedule::StageCost& stage : costs.stages) stage.memory *= settings.ranks / memory;
  Plan plan{.schedule = settings.schedule ? *settings.schedule
                                          : schedule::choose(settings.ranks, settings.microbatches,
                                                             costs, settings.memory)};
  const schedule::Timeline timeline = schedule::simulate(plan.schedule, costs);
  plan.bubble = timeline.bubble();
  const double work = timeline.work * settings.ranks / settings.microbatches;
  for (int i = 0; i < std::ssize(costs.stages); ++i) {
    const double own = costs.stages[i].time(Pass::forward) + costs.stages[i].time(Pass::backward);
    plan.stages.push_back({.rank = plan.schedule.rank_of(i),
                           .parameters = std::move(outline.parameters[i]),
                           .share = work > 0 ? own / work : 0});
  }
  return {std::move(plan), timeline.step};
}

std::string stages_wanted(const Settings& settings) {
  const std::string ranks = counted(settings.ranks, "rank");
  if (!settings.schedule)
    return concat("a pipeline of ", ranks, " needs at least ", settings.ranks);
  return concat("the schedule \"", settings.schedule->name(), "\" on ", ranks, " needs ",
                settings.schedule->stages());
}

}  // namespace

Plan plan_given_cut(Outline outline, const Settings& settings) {
  const auto stages = static_cast<int>(outline.parameters.size());
  if (settings.schedule ? stages != settings.schedule->stages() : stages < settings.ranks) {
    fail<ArgumentError>(
        "Pipeline: ", settings.split.empty() ? "the pipe_split() markers give " : "split gives ",
        counted(stages, "stage"), ", but ", stages_wanted(settings),
        ". Change the cuts or the ranks",
        settings.schedule ? ", or use the schedule \"auto\"." : ".");
  }
  return lay_out(std::move(outline), settings).first;
}

Plan plan_best_cut(const std::function<Outline(int stages)>& cut, const MostStages& most,
                   const Settings& settings) {
  const int stages = settings.schedule ? settings.schedule->stages() : settings.ranks;
  if (stages > most.count) {
    fail<ArgumentError>("Pipeline: the model can give at most ", counted(most.count, "stage"),
                        ", one per ", most.one_per, ", but ", stages_wanted(settings),
                        ". Use fewer ranks, or ", most.to_get_more, '.');
  }
  auto best = lay_out(cut(stages), settings);
  if (!settings.schedule && stages > 1 && 2 * stages <= most.count) {
    auto finer = lay_out(cut(2 * stages), settings);
    if (finer.second < best.second) best = std::move(finer);
  }
  return std::move(best.first);
}

}  // namespace headrace::pipeline
