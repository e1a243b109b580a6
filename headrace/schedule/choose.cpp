// Simulates the candidates for "auto" and keeps the fastest that fits.
#include "headrace/schedule/choose.h"

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <limits>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/greedy.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/sizes.h"

namespace headrace::schedule {
namespace {

/// Keeps the fastest schedule within a memory limit; the later entry wins a tie.
class Contest {
 public:
  Contest(const Costs& costs, double memory, Objective objective)
      : costs_(&costs), memory_(memory), objective_(objective) {}

  void enter(Schedule schedule) {
    const Timeline timeline = simulate(schedule, *costs_);
    if (within(timeline.peak_memory, memory_) && within(timeline.length(objective_), length_)) {
      length_ = timeline.length(objective_);
      winner_ = std::move(schedule);
    }
  }

  std::optional<Schedule> take_winner() { return std::move(winner_); }

 private:
  const Costs* costs_;
  double memory_;
  Objective objective_;
  double length_ = std::numeric_limits<double>::infinity();
  std::optional<Schedule> winner_;
};

/// One micro-batch through the whole model, or more if 1F1B's early stages are the heavy ones.
double default_memory(int ranks, const Costs& costs) {
  double total = 0;
  for (const StageCost& stage : costs.stages) {
    total += stage.memory;
  }
  if (std::cmp_equal(costs.stages.size(), ranks)) {
    for (int rank = 0; rank < ranks; ++rank) {
      total = std::max(total, (ranks - rank) * costs.stages[rank].memory);
    }
  }
  return total;
}

std::vector<Placement> candidate_placements(int ranks, const Costs& costs) {
  const int stages = static_cast<int>(costs.stages.size());
  if (stages == ranks || ranks == 1) {
    return {looped_placement(ranks, stages)};
  }
  std::vector<double> times;
  std::vector<double> memories;
  for (const StageCost& stage : costs.stages) {
    times.push_back(stage.time(Pass::forward) + stage.time(Pass::backward));
    memories.push_back(stage.memory);
  }
  return {
      looped_placement(ranks, stages),
      consecutive_placement(ranks, memories),
      consecutive_placement(ranks, times),
      zigzag_placement(ranks, stages),
  };
}

std::optional<Schedule> best_named(int ranks, int microbatches, const Costs& costs, double memory,
                                   Objective objective) {
  Contest contest(costs, memory, objective);
  for (const std::string_view name : names()) {
    if (std::cmp_equal(ranks * stages_per_rank(name), costs.stages.size())) {
      contest.enter(make_schedule(name, ranks, microbatches));
    }
  }
  return contest.take_winner();
}

Schedule best_greedy(int ranks, int microbatches, const Costs& costs, double memory,
                     Objective objective) {
  Contest contest(costs, memory, objective);
  double least = std::numeric_limits<double>::infinity();
  for (const Placement& placement : candidate_placements(ranks, costs)) {
    const double needed = least_memory(placement, costs);
    least = std::min(least, needed);
    if (!within(needed, memory)) {
      continue;
    }
    for (const Fallback fallback : {Fallback::input_gradient, Fallback::weight_gradient}) {
      contest.enter(
          Schedule(greedy_rows(placement, microbatches, costs, memory, fallback), "greedy"));
    }
  }
  if (auto winner = contest.take_winner()) {
    return std::move(*winner);
  }
  // Enough digits that the printed figure is itself accepted.
  fail<ArgumentError>("choose: no schedule of ", counted(costs.stages.size(), "stage"), " on ",
                      counted(ranks, "rank"), " fits in memory ", std::setprecision(12), memory,
                      ". The least that works is ", least, ".");
}

}  // namespace

Schedule choose(int ranks, int microbatches, const Costs& costs, std::optional<double> memory,
                Objective objective) {
  check_sizes("choose", ranks, static_cast<std::int64_t>(costs.stages.size()), microbatches);
  check_costs("choose", costs);
  const double limit = memory.value_or(default_memory(ranks, costs));
  if (auto named = best_named(ranks, microbatches, costs, limit, objective)) {
    return std::move(*named);
  }
  return best_greedy(ranks, microbatches, costs, limit, objective);
}

}  // namespace headrace::schedule
