#include "headrace/schedule/walk.h"

#include <utility>

namespace headrace::schedule {

// Times rows of actions along the chain of stages and the skips.

Timer::Timer(StageRanks placement, int microbatches, const Costs& costs)
    : placement_(std::move(placement)),
      microbatches_(microbatches),
      costs_(&costs),
      inlets_(placement_.size() * kLanesPerStage),
      times_(placement_.size(), microbatches) {
  for (int stage = 1; std::cmp_less(stage, placement_.size()); ++stage) {
    connect({.from = stage - 1, .to = stage});
  }
  for (const Skip& skip : costs.skips) {
    connect(skip);
  }
}

void Timer::connect(const Skip& edge) {
  const bool local = placement_[edge.from] == placement_[edge.to];
  const double delay = local ? 0 : edge.latency.value_or(costs_->latency);
  inlets_[lane_of({edge.to, Pass::forward})].push_back({edge.from, delay});
  inlets_[lane_of({edge.from, Pass::input_gradient})].push_back({edge.to, delay});
}

bool Timer::run(const Rows& rows) {
  std::vector<double> free(rows.size());
  const auto reached = walk(rows, placement_, microbatches_, [&](int rank, const Action& action) {
    free[rank] = run(action, free[rank]);
  });
  return std::ranges::equal(reached, rows, {}, {}, &std::vector<Action>::size);
}

std::optional<Action> Timer::last_sender(const Action& action) const {
  const auto& inlets = inlets_[lane_of(action)];
  const auto last = std::ranges::max_element(
      inlets, {}, [&](const Inlet& inlet) { return end(sender(inlet, action)) + inlet.delay; });
  return last == inlets.end() ? std::nullopt : std::optional(sender(*last, action));
}

}  // namespace headrace::schedule
