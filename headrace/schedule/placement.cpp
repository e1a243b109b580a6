// Deals stages to ranks.
#include "headrace/schedule/placement.h"

#include <algorithm>
#include <numeric>

#include "headrace/schedule/balance.h"

namespace headrace::schedule {

Placement zigzag_placement(int ranks, int stages) {
  Placement placement = looped_placement(2 * ranks, stages);
  for (int& rank : placement) {
    rank = std::min(rank, (2 * ranks) - 1 - rank);
  }
  return placement;
}

Placement looped_placement(int ranks, int stages) {
  Placement placement(stages);
  for (int stage = 0; stage < stages; ++stage) {
    placement[stage] = stage % ranks;
  }
  return placement;
}

Placement consecutive_placement(int ranks, std::span<const double> weights) {
  Placement placement(weights.size());
  for (const size_t first : balance(weights, {}, ranks)) {
    placement[first] = 1;
  }
  std::partial_sum(placement.begin(), placement.end(), placement.begin());
  return placement;
}

}  // namespace headrace::schedule
