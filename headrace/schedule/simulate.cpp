// Times each action of a schedule and tracks each rank's memory.
#include "headrace/schedule/simulate.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/accounting.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {
namespace {

std::vector<RankTimeline> time_actions(const Schedule& schedule, const Costs& costs) {
  std::vector<RankTimeline> ranks(schedule.ranks());
  Timer timer(schedule.placement(), schedule.microbatches(), costs);
  timer.run(schedule.rows());
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    ranks[rank].intervals.reserve(schedule.actions(rank).size());
    for (const Action& action : schedule.actions(rank)) {
      ranks[rank].intervals.push_back({.start = timer.start(action), .end = timer.end(action)});
    }
  }
  return ranks;
}

/// To twelve digits, so that nine thirds are reported as 3 and not as a hair over that limit.
double without_rounding_noise(double sum) {
  std::array<char, 32> text{};
  const char* end =
      std::to_chars(text.data(), text.data() + text.size(), sum, std::chars_format::general, 12)
          .ptr;
  std::from_chars(text.data(), end, sum);
  return sum;
}

double mean_work(const Schedule& schedule, const Costs& costs) {
  double microbatch = 0;
  for (const StageCost& stage : costs.stages) {
    microbatch += stage.total_time();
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
    peak_memory = without_rounding_noise(peak_memory_of(schedule.actions(rank), costs));
    timeline.peak_memory = std::max(timeline.peak_memory, peak_memory);
    timeline.step = std::max(timeline.step, intervals.back().end);
    timeline.span = std::max(timeline.span, intervals.back().end - intervals.front().start);
  }
  return timeline;
}

Schedule on_one_rank(const Schedule& schedule) {
  const Timeline timeline =
      simulate(schedule, {.stages = std::vector<StageCost>(schedule.stages())});
  std::multimap<double, Action> by_start;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (size_t i = 0; i < schedule.actions(rank).size(); ++i)
      by_start.emplace(timeline.ranks[rank].intervals[i].start, schedule.actions(rank)[i]);
  }
  std::vector<Action> row;
  row.reserve(by_start.size());
  for (const auto& [start, action] : by_start) row.push_back(action);
  return Schedule({std::move(row)}, schedule.name());
}

}  // namespace headrace::schedule
