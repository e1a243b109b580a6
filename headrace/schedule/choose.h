// What the schedule "auto" means.
#pragma once

#include <optional>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {

/// A schedule of `costs.stages.size()` stages, any count from `ranks` up, whose peak is within
/// `memory` (default: what 1F1B needs, which always works). It is the fastest named schedule that
/// fits, a zero-bubble one on ties, or else one called "greedy" that is built for these costs.
/// Throws `ArgumentError` with the least memory that would work if nothing fits.
Schedule choose(int ranks, int microbatches, const Costs& costs,
                std::optional<double> memory = std::nullopt, Objective objective = Objective::step);

}  // namespace headrace::schedule
