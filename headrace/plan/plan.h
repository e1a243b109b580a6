// How a pipeline has laid out its model.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace {

struct StagePlan {
  int rank = 0;
  c10::Device device = c10::kCPU;
  /// Those it reads, under the model's own names. A tied weight is in several stages.
  std::vector<std::string> parameters;
  /// Its estimated share of the work, from 0 to 1.
  double share = 0;
  /// What its forward pass saves of one micro-batch. Unknown for an eager stage.
  std::optional<int64_t> saved_bytes;
};

struct Plan {
  std::vector<StagePlan> stages;
  Schedule schedule;
  /// The estimated share of a step for which a rank is idle.
  double bubble = 0;
  /// For the latest call, each place where the micro-batches must wait for each other: the
  /// operator, its line in the model's code, and the cost.
  std::vector<std::string> barriers;
  /// For the latest step, the most memory that each rank needs: weights, gradients, activations and
  /// the batch. Empty for eager stages.
  std::vector<int64_t> peak_bytes;
};

/// A table with a row per stage.
std::ostream& operator<<(std::ostream& out, const Plan& plan);

}  // namespace headrace
