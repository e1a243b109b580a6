// Gives each buffer of a step its place in its rank's arena, and so predicts the rank's peak.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/compile/program.h"
#include "headrace/schedule/schedule.h"

namespace headrace::plan {

struct MicrobatchStages {
  const graph::Capture* capture = nullptr;
  std::vector<const compile::Program*> programs;  // by stage
  bool recomputes = false;                        // F, at the start of I
};

struct RankMemory {
  /// By micro-batch, by stage and by buffer. With a recomputation, those of the first F follow.
  std::vector<std::vector<std::vector<int64_t>>> offsets;
  int64_t planned_bytes = 0;    // that those reach
  int64_t unplanned_bytes = 0;  // the most that the arena holds besides
  int64_t lasting_bytes = 0;    // the weights, their casts and gradients, and the batch
  /// With the weights, their gradients, the batch, and the results that ATen allocates.
  int64_t peak_bytes = 0;
};

/// `actions` are one rank's, in order. Those of further micro-batches are left out.
RankMemory plan_memory(std::span<const Action> actions,
                       std::span<const MicrobatchStages> microbatches, bool has_backward);

}  // namespace headrace::plan
