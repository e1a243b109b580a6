// Spreads costs over equal stages.
#include "headrace/schedule/costs.h"

#include "headrace/schedule/sizes.h"

namespace headrace::schedule {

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

}  // namespace headrace::schedule
