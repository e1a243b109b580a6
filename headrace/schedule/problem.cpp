// Scores drafts and measures placements.
#include "headrace/schedule/problem.h"

#include <algorithm>
#include <utility>

namespace headrace::schedule {
namespace {

constexpr double kWeightOfTheMean = 0.25;

}  // namespace

void split_backwards(std::vector<Action>& row) {
  std::vector<Action> split;
  for (const Action& action : row) {
    if (action.pass == Pass::backward) {
      split.push_back(with_pass(action, Pass::input_gradient));
      split.push_back(with_pass(action, Pass::weight_gradient));
    } else {
      split.push_back(action);
    }
  }
  row = std::move(split);
}

Score score_of(const Rows& rows, const Timer& timer, Objective objective) {
  Score score{.length = 0};
  double sum = 0;
  for (int rank = 0; std::cmp_less(rank, rows.size()); ++rank) {
    const double start = objective == Objective::span ? timer.start(rows[rank].front()) : 0;
    const double length = timer.end(rows[rank].back()) - start;
    sum += length;
    if (length > score.length) {
      score.length = length;
      score.slowest_rank = rank;
    }
  }
  score.guide = score.length + kWeightOfTheMean * sum / static_cast<double>(rows.size());
  return score;
}

std::vector<double> rank_loads(const Placement& placement, const Costs& costs) {
  return rank_sums(placement, [&](int stage) { return costs.stages[stage].total_time(); });
}

std::vector<Trip> round_trips(const Placement& placement, const Costs& costs) {
  std::vector<Trip> trips(placement.size());
  Trip trip;
  for (size_t stage = placement.size(); stage-- > 0;) {
    const bool sends = stage + 1 < placement.size() && placement[stage + 1] != placement[stage];
    const double latency = sends ? costs.latency : 0;
    trip.out += costs.stages[stage].forward + latency;
    trip.back += costs.stages[stage].input_gradient + latency;
    trips[stage] = trip;
  }
  return trips;
}

}  // namespace headrace::schedule
