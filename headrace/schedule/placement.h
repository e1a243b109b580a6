// Ways to deal stages to ranks.
#pragma once

#include <span>
#include <vector>

namespace headrace::schedule {

/// The rank of each stage.
using StageRanks = std::vector<int>;

int rank_count(const StageRanks& placement);

/// For each rank, its stages in rising order.
std::vector<std::vector<int>> stages_by_rank(const StageRanks& placement);

/// For each rank, the sum of `weight(stage)` over its stages.
template <class Weight>
std::vector<double> rank_sums(const StageRanks& placement, Weight weight) {
  std::vector<double> sums(rank_count(placement));
  for (int stage = 0; stage < std::ssize(placement); ++stage) {
    sums[placement[stage]] += weight(stage);
  }
  return sums;
}

/// 0, 1, 2, 2, 1, 0, 0, 1, ...: a V when there are two stages per rank.
StageRanks zigzag_placement(int ranks, int stages);

/// 0, 1, 2, 0, 1, 2, ...
StageRanks looped_placement(int ranks, int stages);

/// Consecutive stages share a rank, so that the ranks' sums of `weights` are even.
StageRanks consecutive_placement(int ranks, std::span<const double> weights);

/// The heaviest stage first, each to the rank with the least of `weights` so far. Ranks are
/// numbered by their first stages.
StageRanks levelled_placement(int ranks, std::span<const double> weights);

}  // namespace headrace::schedule
