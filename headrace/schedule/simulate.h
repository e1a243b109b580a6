// Predicts the time and memory of a schedule without running it.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// Which length of a `Timeline` counts.
enum class Objective : std::uint8_t { step, span };

struct Interval {
  double start = 0;
  double end = 0;
};

struct RankTimeline {
  /// One per action of `Schedule::actions(rank)`.
  std::vector<Interval> intervals;
  double peak_memory = 0;
};

struct Timeline {
  /// The last finish.
  double step = 0;
  /// The longest time from one rank's first action to the end of its last.
  double span = 0;
  /// The time a rank spends computing, averaged over the ranks.
  double work = 0;
  /// The largest of the ranks' peaks.
  double peak_memory = 0;
  std::vector<RankTimeline> ranks;

  [[nodiscard]] double length(Objective objective) const;
  /// The idle fraction, `1 - work / length`.
  [[nodiscard]] double bubble(Objective objective = Objective::step) const;
};

/// Starts each action as soon as its rank is free and its inputs have arrived, those along
/// `costs.skips` too. A B sends its gradient when all of it is done. `costs` must have one entry
/// per stage.
Timeline simulate(const Schedule& schedule, const Costs& costs);

/// All actions on a single rank, with each rank's in the order that it had.
Schedule on_one_rank(const Schedule& schedule);

}  // namespace headrace::schedule
