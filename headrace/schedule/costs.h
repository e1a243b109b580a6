// What stages and messages cost, in time and in activation memory.
#pragma once

#include <string_view>
#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// One micro-batch through one stage. Times are in any one unit.
struct StageCost {
  double forward = 1;
  double input_gradient = 1;
  double weight_gradient = 1;
  /// What F adds. The unit is one rank's share of the model, so the stages sum to the ranks.
  double memory = 1;
  /// The fraction of `memory` that outlives I and is freed by W.
  double kept_for_w = 0.5;

  [[nodiscard]] double time(Pass pass) const;
  /// Negative for the passes that free memory.
  [[nodiscard]] double memory_change(Pass pass) const;
};

struct Costs {
  std::vector<StageCost> stages;
  /// Delays each message between two ranks and occupies neither.
  double latency = 0;
};

/// Equal stages that together cost `ranks` times `share`.
Costs even_costs(int ranks, int stages, const StageCost& share = {}, double latency = 0);

/// Throws `ArgumentError`, in the name of `call`, unless `is_cost` holds throughout and each
/// `kept_for_w` is a fraction.
void check_costs(std::string_view call, const Costs& costs);

/// From 0 to 1e100, so that sums and squares stay finite.
bool is_cost(double value);

/// `amount <= limit`, forgiving the rounding of long sums.
bool within(double amount, double limit);

}  // namespace headrace::schedule
