// Shortens a schedule by moving single actions along its critical path.
#pragma once

#include "headrace/schedule/problem.h"

namespace headrace::schedule {

/// The best draft found in up to `runs` timings, never worse than `draft`. It runs I and W apart.
/// Stops once no order on the placement can be shorter.
Draft polish(const Problem& problem, Draft draft, int runs);

}  // namespace headrace::schedule
