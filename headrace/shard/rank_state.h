// What belongs to one rank: to a thread of `spawn`, or else to the process.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "headrace/shard/plain_operands.h"

namespace headrace::shard {

class Grid;

/// What is counted. Those between the first and the last are as in `layout::Collective`.
enum class Traffic : std::uint8_t {
  scatter,
  all_gather,
  all_to_all,
  reduce_scatter,
  all_reduce,
  handshake,
};

struct UserRule {
  std::string text;
  std::string whole;
};

struct RankState {
  static const std::shared_ptr<RankState>& current();

  void count(Traffic traffic) { ++counts[static_cast<size_t>(traffic)]; }

  /// The rank's own, or else the process's.
  std::optional<UserRule> rule_for(const std::string& op);

  std::array<std::atomic<int64_t>, static_cast<size_t>(Traffic::handshake) + 1> counts{};
  PlainOperands plain_operands;
  std::mutex mutex;  // for the rest
  std::vector<std::weak_ptr<Grid>> grids;
  std::map<std::string, UserRule> rules;
};

/// Changes whenever any rank registers a rule.
int64_t rules_version();

}  // namespace headrace::shard
