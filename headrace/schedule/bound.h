// What no order on a placement can beat. It tells a search where not to look, and when to stop.
#pragma once

#include <span>

#include "headrace/schedule/problem.h"

namespace headrace::schedule {

/// The largest memory that a rank needs to hold one micro-batch in each of its stages.
double least_memory(const Placement& placement, const Costs& costs);

/// No order on this placement is shorter. Infinite if none fits the memory.
double least_length(const Problem& problem, const Placement& placement);

/// The least over `placements`.
double least_length(const Problem& problem, std::span<const Placement> placements);

}  // namespace headrace::schedule
