// What stages and messages cost, in time and in activation memory.
#pragma once

#include <string_view>
#include <vector>

#include "headrace/schedule/schedule.h"
#include "headrace/schedule/skip.h"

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
  [[nodiscard]] double total_time() const { return forward + time(Pass::backward); }
  /// Negative for the passes that free memory.
  [[nodiscard]] double memory_change(Pass pass) const;
};

inline double StageCost::time(Pass pass) const {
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

inline double StageCost::memory_change(Pass pass) const {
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

struct Costs {
  std::vector<StageCost> stages;
  /// Delays each message between two ranks and occupies neither.
  double latency = 0;
  std::vector<Skip> skips = {};
};

/// Equal stages that together cost `ranks` times `share`.
Costs even_costs(int ranks, int stages, const StageCost& share = {}, double latency = 0);

/// Throws `ArgumentError`, in the name of `call`, unless `is_cost` holds throughout, each
/// `kept_for_w` is a fraction and each skip joins two of the stages.
void check_costs(std::string_view call, const Costs& costs);

/// From 0 to 1e100, so that sums and squares stay finite.
bool is_cost(double value);

/// `amount <= limit`, forgiving the rounding of long sums.
inline bool within(double amount, double limit) { return amount <= limit * (1 + 1e-9); }

/// The most memory that a rank holds while it runs `row`.
double peak_memory_of(const std::vector<Action>& row, const Costs& costs);

}  // namespace headrace::schedule
