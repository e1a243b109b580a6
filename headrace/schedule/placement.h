// Ways to deal stages to ranks.
#pragma once

#include <span>
#include <vector>

namespace headrace::schedule {

/// The rank of each stage.
using Placement = std::vector<int>;

int rank_count(const Placement& placement);

/// For each rank, its stages in rising order.
std::vector<std::vector<int>> stages_by_rank(const Placement& placement);

/// For each rank, the sum of `weight(stage)` over its stages.
template <class Weight>
std::vector<double> rank_sums(const Placement& placement, Weight weight) {
  std::vector<double> sums(rank_count(placement));
  for (int stage = 0; stage < std::ssize(placement); ++stage) {
    sums[placement[stage]] += weight(stage);
  }
  return sums;
}

/// 0, 1, 2, 2, 1, 0, 0, 1, ...: a V when there are two stages per rank.
Placement zigzag_placement(int ranks, int stages);

/// 0, 1, 2, 0, 1, 2, ...
Placement looped_placement(int ranks, int stages);

/// Consecutive stages share a rank, so that the ranks' sums of `weights` are even.
Placement consecutive_placement(int ranks, std::span<const double> weights);

/// The heaviest stage first, each to the rank with the least of `weights` so far. Ranks are
/// numbered by their first stages.
Placement levelled_placement(int ranks, std::span<const double> weights);

}  // namespace headrace::schedule
