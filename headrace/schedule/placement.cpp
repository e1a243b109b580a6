// Deals stages to ranks.
#include "headrace/schedule/placement.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <queue>
#include <tuple>

#include "headrace/schedule/balance.h"

namespace headrace::schedule {

int rank_count(const StageRanks& placement) { return std::ranges::max(placement) + 1; }

std::vector<std::vector<int>> stages_by_rank(const StageRanks& placement) {
  std::vector<std::vector<int>> stages(rank_count(placement));
  for (int stage = 0; stage < std::ssize(placement); ++stage) {
    stages[placement[stage]].push_back(stage);
  }
  return stages;
}

StageRanks zigzag_placement(int ranks, int stages) {
  StageRanks placement = looped_placement(2 * ranks, stages);
  for (int& rank : placement) {
    rank = std::min(rank, (2 * ranks) - 1 - rank);
  }
  return placement;
}

StageRanks looped_placement(int ranks, int stages) {
  StageRanks placement(stages);
  for (int stage = 0; stage < stages; ++stage) {
    placement[stage] = stage % ranks;
  }
  return placement;
}

StageRanks consecutive_placement(int ranks, std::span<const double> weights) {
  StageRanks placement(weights.size());
  for (const size_t first : balance(weights, {}, ranks)) {
    placement[first] = 1;
  }
  std::partial_sum(placement.begin(), placement.end(), placement.begin());
  return placement;
}

StageRanks levelled_placement(int ranks, std::span<const double> weights) {
  std::vector<int> order(weights.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int stage) { return weights[stage]; });
  // The weight, the number of stages, the rank: even weightless stages reach every rank.
  using Load = std::tuple<double, int, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int rank = 0; rank < ranks; ++rank) {
    loads.emplace(0, 0, rank);
  }
  StageRanks placement(weights.size());
  for (const int stage : order) {
    const auto [weight, stages, rank] = loads.top();
    loads.pop();
    loads.emplace(weight + weights[stage], stages + 1, rank);
    placement[stage] = rank;
  }
  std::map<int, int> numbers;
  for (int& rank : placement) {
    rank = numbers.try_emplace(rank, static_cast<int>(numbers.size())).first->second;
  }
  return placement;
}

}  // namespace headrace::schedule
