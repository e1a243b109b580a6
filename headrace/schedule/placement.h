// Ways to deal stages to ranks.
#pragma once

#include <span>
#include <vector>

namespace headrace::schedule {

/// The rank of each stage.
using Placement = std::vector<int>;

/// 0, 1, 2, 2, 1, 0, 0, 1, ...: a V when there are two stages per rank.
Placement zigzag_placement(int ranks, int stages);

/// 0, 1, 2, 0, 1, 2, ...
Placement looped_placement(int ranks, int stages);

/// Consecutive stages share a rank, so that the ranks' sums of `weights` are even.
Placement consecutive_placement(int ranks, std::span<const double> weights);

}  // namespace headrace::schedule
