// Scores drafts and measures placements.
#include "headrace/schedule/problem.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "headrace/schedule/accounting.h"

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

std::vector<double> rank_loads(const StageRanks& placement, const Costs& costs) {
  return rank_sums(placement, [&](int stage) { return costs.stages[stage].total_time(); });
}

std::vector<Trip> round_trips(const StageRanks& placement, const Costs& costs) {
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

// Bounds a step by each rank's work, and by the idling that its memory forces on it.

namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// The most work that `memory` holds, at `work` per `each` of it.
double work_held(double memory, double work, double each) {
  if (work == 0) {
    return 0;
  }
  return each > 0 ? memory / each * work : kUnbounded;
}

/// What one rank's stages add up to.
struct Tally {
  double forwards = 0;
  double backwards = 0;
  double memory = 0;
  /// The most that a full memory holds of F's that are done, and of I's and W's still to do.
  double forwards_held = 0;
  double backwards_held = 0;
  /// One micro-batch's memory, times how long it is held at least.
  double occupancy = 0;

  void add(const StageCost& cost, const Trip& trip, double limit) {
    const double kept = cost.memory * cost.kept_for_w;
    forwards += cost.forward;
    backwards += cost.time(Pass::backward);
    memory += cost.memory;
    forwards_held = std::max(forwards_held, work_held(limit, cost.forward, cost.memory));
    backwards_held = std::max({backwards_held, work_held(limit, cost.weight_gradient, kept),
                               work_held(limit, cost.time(Pass::backward), cost.memory)});
    occupancy += cost.memory * (trip.out + trip.back) + kept * cost.weight_gradient;
  }
};

/// Until its first I can start, a rank runs only the F's that fit. After its last F it has only the
/// work that fits, while that micro-batch goes to the last stage and back to the first.
double rank_bound(const Problem& problem, const std::vector<int>& stages,
                  const std::vector<Trip>& trips) {
  const std::vector<StageCost>& costs = problem.costs.stages;
  Tally tally;
  for (const int stage : stages) {
    tally.add(costs[stage], trips[stage], problem.memory);
  }
  const double count = problem.microbatches;
  const Trip& first = trips[stages.front()];
  const Trip& last = trips[stages.back()];
  const double head = trips.front().out - first.out;
  const double to_first_input = first.out + last.back - costs[stages.back()].input_gradient;
  const double tail =
      last.out - costs[stages.back()].forward + trips.front().back + costs.front().weight_gradient;

  const double forwards = count * tally.forwards;
  const double backwards = count * tally.backwards;
  const double idle = std::max(0.0, to_first_input - std::min(forwards, tally.forwards_held));
  const double own = std::max(forwards + backwards + idle,
                              problem.memory > 0 ? count * tally.occupancy / problem.memory : 0);
  const bool all_fit = within(count * tally.memory, problem.memory);
  const double to_last_forward =
      forwards + (all_fit ? 0 : idle + std::max(0.0, backwards - tally.backwards_held));
  return std::max(own + (problem.objective == Objective::step ? head : 0),
                  head + to_last_forward + tail);
}

}  // namespace

double least_memory(const StageRanks& placement, const Costs& costs) {
  return std::ranges::max(
      rank_sums(placement, [&](int stage) { return costs.stages[stage].memory; }));
}

double least_length(const Problem& problem, const StageRanks& placement) {
  if (!within(least_memory(placement, problem.costs), problem.memory)) {
    return kUnbounded;
  }
  const std::vector<Trip> trips = round_trips(placement, problem.costs);
  double least = 0;
  for (const std::vector<int>& stages : stages_by_rank(placement)) {
    least = std::max(least, rank_bound(problem, stages, trips));
  }
  return least;
}

double least_length(const Problem& problem, std::span<const StageRanks> placements) {
  double least = kUnbounded;
  for (const StageRanks& placement : placements) {
    least = std::min(least, least_length(problem, placement));
  }
  return least;
}

}  // namespace headrace::schedule
