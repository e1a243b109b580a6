// Builds a schedule by repeating the path of one micro-batch at a fixed period.
#pragma once

#include <vector>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

/// One pass over all stages: stage s runs it for micro-batch 0 at tick `start + s * stride`.
struct Sweep {
  Pass pass = Pass::forward;
  int start = 0;
  int stride = 1;
};

/// 1F1B on three ranks is F from tick 0 with stride 1 and B from tick 5 with stride -1, period 2:
///
///     tick     0  1  2  3  4  5  6  7  8  9
///     rank 0   F0 .  F1 .  F2 B0 .  B1 .  B2
///     rank 1   .  F0 .  F1 B0 F2 B1 .  B2
///     rank 2   .  .  F0 B0 F1 B1 F2 B2
struct Pattern {
  std::vector<Sweep> sweeps;
  /// The ticks from one micro-batch to the next.
  int period = 1;
};

/// Ticks only order each rank's actions; the earlier sweep wins a tie. If that order suits the
/// first micro-batch, the rows are valid for any number of them.
Rows repeat(const Pattern& pattern, const Placement& placement, int microbatches);

}  // namespace headrace::schedule
