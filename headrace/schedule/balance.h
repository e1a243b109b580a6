// Splits a sequence of costs into even runs: where to cut a model into stages.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace headrace::schedule {

/// Splits the items into `parts` non-empty runs and returns the index at which each run after the
/// first begins. The largest run is as small as possible, and then so is the sum of squares.
///
/// `cut_costs[i]` is the price of beginning a run at item i, and counts towards the runs on both
/// sides. It has one entry per item (the first is ignored), or none if cuts are free. All costs
/// must be from 0 to 1e100. Exact and deterministic, in O(parts * items * log items) at worst.
std::vector<size_t> balance(std::span<const double> costs, std::span<const double> cut_costs,
                            int parts);

}  // namespace headrace::schedule
