// Searches over placements and the list scheduler's policy.
#pragma once

#include <vector>

#include "headrace/schedule/problem.h"

namespace headrace::schedule {

/// The best of up to `runs` runs of the list scheduler. Starts from `placements`, and from `model`
/// if it has one of them. Stops on reaching the length `enough`.
Draft tune(const Problem& problem, const std::vector<Placement>& placements, Draft model, int runs,
           double enough);

}  // namespace headrace::schedule
