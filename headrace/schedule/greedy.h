// Builds a schedule by playing the step forward and giving each free rank its most urgent action.
#pragma once

#include <vector>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/costs.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/problem.h"

namespace headrace::schedule {

// Tells a rank which forwards it can start without overflowing or locking up its memory.

/// One rank's memory, for lanes that take their micro-batches in order.
///
/// The lead is the oldest micro-batch with a forward still to run here. Younger ones must leave it
/// room for all of the rank's stages. The oldest micro-batch of the whole pipeline can then always
/// advance, which rules out deadlock.
class MemoryBudget {
 public:
  /// `stages` are the rank's, in rising order. Keeps a reference to `costs`.
  MemoryBudget(std::vector<int> stages, const Costs& costs, double limit);

  [[nodiscard]] bool spares_the_lead(const Action& forward) const {
    return forward.microbatch == lead_ || within(claimed_ + memory_of(forward.stage), limit_);
  }
  [[nodiscard]] bool has_room(const Action& forward) const {
    return within(held_ + memory_of(forward.stage), limit_);
  }

  void record(const Action& action);

 private:
  [[nodiscard]] double memory_of(int stage) const { return costs_->stages[stage].memory; }
  void pass_the_lead_on();

  std::vector<int> stages_;
  const Costs* costs_;
  double limit_;
  /// For each of `stages_`, the forwards that it has run.
  std::vector<int> forwards_;
  int lead_ = 0;
  double held_ = 0;
  /// All that the lead needs, plus what younger micro-batches hold.
  double claimed_ = 0;
};

// The few numbers that steer the list scheduler, and what they mean for each stage.

/// Any values from 0 up give a valid schedule.
struct Policy {
  /// Scales how far each stage's F's may run ahead of its I's. At 1 that just fills the memory.
  double depth = 1;
  /// The depth before a stage's first I. Filling the memory with F's shortens the warm-up; a lower
  /// `depth` then leaves it to W's that are put off, which shortens the cool-down.
  double opening_depth = 1;
  /// Added to each stage's depth before it is rounded down.
  double rounding = 0.5;
  /// At 0 the oldest micro-batch goes first. Higher values favour younger ones that are earlier on
  /// their way forward, and on their way back.
  double forward_stretch = 1;
  double backward_stretch = 1;
  /// By how many micro-batches an F is favoured over an I. 1 is neutral.
  double lean = 1;
  /// By how many micro-batches a W that makes room for an F is less urgent than that F.
  double reluctance = 0;
  /// A rank waits for a more urgent action if that arrives within this fraction of the F or I that
  /// it could start now, of the W, or of either if the rank has time to spare.
  double patience = 0;
  double weight_patience = 0;
  double spare_patience = 0;
};

struct StageRule {
  /// The most micro-batches between the stage's F and its I; at least 1.
  int window = 1;
  /// So many F's may run whatever the window.
  int opening = 1;
  /// The action with the least sum of phase and micro-batch is the most urgent.
  double forward_phase = 0;
  double input_phase = 0;
};

std::vector<StageRule> stage_rules(const Problem& problem, const StageRanks& placement,
                                   const Policy& policy);

/// Rows of F, I and W. The problem's memory must be at least the placement's `least_memory`.
Draft greedy_draft(const Problem& problem, const StageRanks& placement, const Policy& policy);

/// `model` has no B. Each rank keeps its order until the last micro-batch has entered it, and
/// `policy` then orders its cool-down. Scored as infinitely long if the ranks come to block each
/// other.
Draft greedy_ending(const Problem& problem, const Draft& model, const Policy& policy);

}  // namespace headrace::schedule
