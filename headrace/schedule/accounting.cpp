// Says which cost is out of range, and follows a row's memory.
#include "headrace/schedule/accounting.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"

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

void check_skips(std::string_view call, std::span<const Skip> skips, int stages) {
  for (const Skip& skip : skips) {
    if (skip.from < 0 || skip.from >= skip.to || skip.to >= stages) {
      fail<ArgumentError>(call, ": a skip leads from stage ", skip.from, " to stage ", skip.to,
                          ", but it must lead to a later stage, and the stages are 0 to ",
                          stages - 1, ".");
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
