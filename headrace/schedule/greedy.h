// Builds a schedule by playing the step forward and giving each free rank its most urgent action.
#pragma once

#include "headrace/schedule/placement.h"
#include "headrace/schedule/policy.h"
#include "headrace/schedule/problem.h"

namespace headrace::schedule {

/// Rows of F, I and W. The problem's memory must be at least the placement's `least_memory`.
Draft greedy_draft(const Problem& problem, const Placement& placement, const Policy& policy);

/// `model` has no B. Each rank keeps its order until the last micro-batch has entered it, and
/// `policy` then orders its cool-down. Scored as infinitely long if the ranks come to block each
/// other.
Draft greedy_ending(const Problem& problem, const Draft& model, const Policy& policy);

}  // namespace headrace::schedule
