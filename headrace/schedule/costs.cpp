// Looks up, spreads and checks costs.
#include "headrace/schedule/costs.h"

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

double StageCost::time(Pass pass) const {
  switch (pass) {
    case Pass::forward:
      return forward;
    case Pass::input_gradient:
      return input_gradient;
    case Pass::weight_gradient:
      return weight_gradient;
    default:
      return input_gradient + weight_gradient;
  }
}

double StageCost::memory_change(Pass pass) const {
  switch (pass) {
    case Pass::forward:
      return memory;
    case Pass::input_gradient:
      return -memory * (1 - kept_for_w);
    case Pass::weight_gradient:
      return -memory * kept_for_w;
    default:
      return -memory;
  }
}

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
}

bool is_cost(double value) { return value >= 0 && value <= 1e100; }

bool within(double amount, double limit) { return amount <= limit * (1 + 1e-9); }

}  // namespace headrace::schedule
