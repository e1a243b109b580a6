// Derives each stage's window and phases from the path of one micro-batch.
#include "headrace/schedule/policy.h"

#include <algorithm>
#include <limits>

namespace headrace::schedule {
namespace {

/// With more memory than this many round trips need, favouring forwards further gains nothing.
constexpr double kMostStretch = 3;

/// In units of the busiest rank's time for one micro-batch.
std::vector<Trip> trips_in_periods(const Placement& placement, const Costs& costs) {
  const double period = std::max({std::ranges::max(rank_loads(placement, costs)),
                                  costs.latency * 1e-6, std::numeric_limits<double>::min()});
  std::vector<Trip> trips = round_trips(placement, costs);
  for (Trip& trip : trips) {
    trip = {.out = trip.out / period, .back = trip.back / period};
  }
  return trips;
}

/// How many times as long the trips may take before a rank's memory is full.
double affordable_stretch(const Problem& problem, const Placement& placement,
                          const std::vector<Trip>& trips) {
  const double held = std::ranges::max(rank_sums(placement, [&](int stage) {
    return problem.costs.stages[stage].memory * (trips[stage].out + trips[stage].back);
  }));
  constexpr double kAmple = 1e9;
  return problem.memory < held * kAmple ? problem.memory / held : kAmple;
}

}  // namespace

std::vector<StageRule> stage_rules(const Problem& problem, const Placement& placement,
                                   const Policy& policy) {
  const std::vector<Trip> trips = trips_in_periods(placement, problem.costs);
  const double affordable = affordable_stretch(problem, placement, trips);
  const double stretch = std::min(affordable, kMostStretch);
  std::vector<StageRule> rules;
  rules.reserve(trips.size());
  for (const auto& [out, back] : trips) {
    const auto window = [&, trip = out + back](double depth) {
      const double size = depth * affordable * trip + policy.rounding;
      return static_cast<int>(std::clamp<double>(size, 1, problem.microbatches));
    };
    rules.push_back({
        .window = window(policy.depth),
        .opening = window(policy.opening_depth),
        .forward_phase = -policy.forward_stretch * stretch * out,
        .input_phase = policy.backward_stretch * stretch * back + policy.lean - 1,
    });
  }
  return rules;
}

}  // namespace headrace::schedule
