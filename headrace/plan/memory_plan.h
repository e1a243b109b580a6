// Gives each buffer of a step its place in its rank's arena, and so predicts the rank's peak.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/compile/program.h"
#include "headrace/plan/plan.h"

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
  MemoryUse use;                // without the weights that it gathers

  [[nodiscard]] int64_t peak_bytes() const { return use.total() - use.optimizer; }
};

/// Of a tensor's accumulator, and of its `.grad` if that has another dtype.
int64_t gradient_bytes(const graph::TensorType& tensor);

/// When a schedule's actions start if all stages take as long, and so how long its messages wait.
class StartTimes {
 public:
  /// Refers to `schedule`.
  explicit StartTimes(const Schedule& schedule);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  /// For a B it takes the I.
  [[nodiscard]] double of(const Action& action) const { return starts_[index_of(action)]; }

 private:
  [[nodiscard]] size_t index_of(const Action& action) const;

  const Schedule& schedule_;
  std::vector<double> starts_;
};

/// The actions of further micro-batches are left out.
RankMemory plan_memory(const StartTimes& times, int rank,
                       std::span<const MicrobatchStages> microbatches, bool has_backward);

}  // namespace headrace::plan
