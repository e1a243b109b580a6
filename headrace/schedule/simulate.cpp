// Times each action of a schedule and tracks each rank's memory.
#include "headrace/schedule/simulate.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {
namespace {

std::vector<RankTimeline> time_actions(const Schedule& schedule, const Costs& costs) {
  std::vector<RankTimeline> ranks(schedule.ranks());
  ActionTable<double> arrival(schedule.stages(), schedule.microbatches());
  walk(schedule.rows(), schedule.placement(), schedule.microbatches(),
       [&](int rank, const Action& action) {
         auto& intervals = ranks[rank].intervals;
         const double start =
             std::max(arrival[action], intervals.empty() ? 0 : intervals.back().end);
         const double end = start + costs.stages[action.stage].time(action.pass);
         intervals.push_back({.start = start, .end = end});
         if (const auto receiver = receiver_of(action, schedule.stages())) {
           const bool local = schedule.rank_of(receiver->stage) == rank;
           arrival[*receiver] = end + (local ? 0 : costs.latency);
         }
       });
  return ranks;
}

double peak_memory_of(const std::vector<Action>& row, const Costs& costs) {
  double held = 0;
  double peak = 0;
  for (const Action& action : row) {
    held += costs.stages[action.stage].memory_change(action.pass);
    peak = std::max(peak, held);
  }
  return peak;
}

double mean_work(const Schedule& schedule, const Costs& costs) {
  double microbatch = 0;
  for (const StageCost& stage : costs.stages) {
    microbatch += stage.time(Pass::forward) + stage.time(Pass::backward);
  }
  return microbatch * schedule.microbatches() / schedule.ranks();
}

}  // namespace

double Timeline::length(Objective objective) const {
  return objective == Objective::step ? step : span;
}

double Timeline::bubble(Objective objective) const {
  return within(length(objective), work) ? 0 : 1 - (work / length(objective));
}

Timeline simulate(const Schedule& schedule, const Costs& costs) {
  if (std::cmp_not_equal(costs.stages.size(), schedule.stages())) {
    fail<ArgumentError>("simulate: schedule \"", schedule.name(), "\" has ",
                        counted(schedule.stages(), "stage"), " but there are costs for ",
                        costs.stages.size(), ". Pass one cost per stage.");
  }
  check_costs("simulate", costs);
  Timeline timeline{.work = mean_work(schedule, costs), .ranks = time_actions(schedule, costs)};
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    auto& [intervals, peak_memory] = timeline.ranks[rank];
    peak_memory = peak_memory_of(schedule.actions(rank), costs);
    timeline.peak_memory = std::max(timeline.peak_memory, peak_memory);
    timeline.step = std::max(timeline.step, intervals.back().end);
    timeline.span = std::max(timeline.span, intervals.back().end - intervals.front().start);
  }
  return timeline;
}

}  // namespace headrace::schedule
