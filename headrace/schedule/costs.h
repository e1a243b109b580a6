// What stages and messages cost, in time and in activation memory.
#pragma once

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

}  // namespace headrace::schedule
