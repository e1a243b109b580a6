// What the schedule "auto" means.
#pragma once

#include <optional>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {

/// Searches the placements and orders of `costs.stages.size()` stages, any count from `ranks` up,
/// for the shortest whose peak is within `memory` (default: what 1F1B needs, which always works).
///
/// The result is never slower than a named schedule of that many stages that fits. It is that
/// schedule, a zero-bubble one on ties, unless the search finds a faster one, which is named
/// "auto". Each stage's passes take the micro-batches in order. The effort is counted, not timed,
/// so the same arguments always give the same schedule.
///
/// Throws `ArgumentError` with the least memory that would work if nothing fits.
Schedule choose(int ranks, int microbatches, const Costs& costs,
                std::optional<double> memory = std::nullopt, Objective objective = Objective::step);

struct SearchOptions {
  /// One micro-batch through one rank's whole share of the model.
  StageCost share = {};
  double latency = 0;
  /// By default what 1F1B needs.
  std::optional<double> memory = std::nullopt;
  Objective objective = Objective::step;
  /// By default the best from 1 to 4, and the fewest on ties.
  std::optional<int> stages_per_rank = std::nullopt;
};

/// As `choose`, with more effort, for a model that can be cut into any number of even stages. To
/// time the result, use `even_costs(ranks, result.stages(), options.share, options.latency)`.
Schedule search(int ranks, int microbatches, const SearchOptions& options = {});

/// One micro-batch through the whole model, or more if 1F1B's early stages are the heavy ones.
double default_memory(int ranks, const Costs& costs);

}  // namespace headrace::schedule
