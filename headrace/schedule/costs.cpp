// Looks up, spreads and checks costs.
#include "headrace/schedule/costs.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/sizes.h"

namespace headrace::schedule {
namespace {

constexpr std::string_view kCostRule = " but must be from 0 to 1e100.";

void check_stage_cost(std::string_view call, size_t stage, const StageCost& cost) {
  for (const auto& [name, value] : {
           std::pair{"forward", cost.forward},
           {"input_gradient", cost.input_gradient},
           {"weight_gradient", cost.weight_gradient},
           {"memory", cost.memory},
       }) {
    if (!is_cost(value)) {
      fail<ArgumentError>(call, ": the ", name, " cost of stage ", stage, " is ", value, kCostRule);
    }
  }
  if (!is_cost(cost.kept_for_w) || cost.kept_for_w > 1) {
    fail<ArgumentError>(call, ": kept_for_w of stage ", stage, " is ", cost.kept_for_w,
                        " but must be from 0 to 1.");
  }
}

}  // namespace

Costs even_costs(int ranks, int stages, const StageCost& share, double latency) {
  check_sizes("even_costs", ranks, stages, 1);
  const double part = static_cast<double>(ranks) / stages;
  const StageCost stage{
      .forward = share.forward * part,
      .input_gradient = share.input_gradient * part,
      .weight_gradient = share.weight_gradient * part,
      .memory = share.memory * part,
      .kept_for_w = share.kept_for_w,
  };
  return {.stages = std::vector(stages, stage), .latency = latency};
}

void check_costs(std::string_view call, const Costs& costs) {
  for (size_t stage = 0; stage < costs.stages.size(); ++stage) {
    check_stage_cost(call, stage, costs.stages[stage]);
  }
  if (!is_cost(costs.latency)) {
    fail<ArgumentError>(call, ": latency is ", costs.latency, kCostRule);
  }
  check_skips(call, costs.skips, static_cast<int>(costs.stages.size()));
  for (const auto& [from, to, latency] : costs.skips) {
    if (latency && !is_cost(*latency)) {
      fail<ArgumentError>(call, ": the latency of the skip from stage ", from, " to stage ", to,
                          " is ", *latency, kCostRule);
    }
  }
}

bool is_cost(double value) { return value >= 0 && value <= 1e100; }

double peak_memory_of(const std::vector<Action>& row, const Costs& costs) {
  double held = 0;
  double peak = 0;
  for (const Action& action : row) {
    held += costs.stages[action.stage].memory_change(action.pass);
    peak = std::max(peak, held);
  }
  return peak;
}

}  // namespace headrace::schedule
