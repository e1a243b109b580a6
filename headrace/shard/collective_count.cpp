// Reads a rank's counts of collectives, from when a `CollectiveCount` is made until it is stopped.
#include "headrace/layout/route.h"
#include "headrace/shard/rank_state.h"
#include "headrace/shard/shard.h"

namespace headrace {

CollectiveCount::CollectiveCount() : rank_(shard::RankState::current()) { start_ = so_far(); }

std::vector<int64_t> CollectiveCount::so_far() const {
  const auto& counts = static_cast<const shard::RankState*>(rank_.get())->counts;
  return end_.value_or(std::vector<int64_t>(counts.begin(), counts.end()));
}

void CollectiveCount::stop() { end_ = so_far(); }

std::map<std::string, int64_t> CollectiveCount::counts() const {
  const std::vector<int64_t> now = so_far();
  std::map<std::string, int64_t> counts{{"scatter", now[0] - start_[0]}};
  for (size_t i = 1; i + 1 < now.size(); ++i) {
    counts.emplace(layout::name_of(static_cast<layout::Collective>(i)), now[i] - start_[i]);
  }
  return counts;
}

int64_t CollectiveCount::total() const {
  int64_t total = 0;
  for (const auto& entry : counts()) total += entry.second;
  return total;
}

int64_t CollectiveCount::handshakes() const { return so_far().back() - start_.back(); }

}  // namespace headrace
