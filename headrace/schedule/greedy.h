// Builds a schedule by playing the step forward and giving each free rank its best ready action.
#pragma once

#include <cstdint>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

/// What a rank does when it cannot run an F. Once its F's are over, I always comes before W.
enum class Fallback : std::uint8_t { weight_gradient, input_gradient };

/// The largest memory that a rank needs to hold one micro-batch in each of its stages.
double least_memory(const Placement& placement, const Costs& costs);

/// Rows of F, I and W, with each stage's micro-batches in order. They never deadlock, and their
/// peak is within `memory` if that is at least `least_memory`.
Rows greedy_rows(const Placement& placement, int microbatches, const Costs& costs, double memory,
                 Fallback fallback);

}  // namespace headrace::schedule
