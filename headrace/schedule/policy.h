// The few numbers that steer the list scheduler, and what they mean for each stage.
#pragma once

#include <vector>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/problem.h"

namespace headrace::schedule {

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

std::vector<StageRule> stage_rules(const Problem& problem, const Placement& placement,
                                   const Policy& policy);

}  // namespace headrace::schedule
