// What belongs to one rank: to a thread of `spawn`, or else to the process.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/dispatch/phantom.h"
#include "headrace/shard/identity.h"

namespace headrace::shard {

// A plain tensor that meets a sharded one counts as replicated. Each rank takes a few sums of it,
// and these samples travel with the next collective, which fails if they differ.

/// One rank's. Any thread may use it.
class PlainOperands {
 public:
  /// `use` is the same on all ranks. `reader` is for the error.
  void note(const at::Tensor& tensor, Identity use, std::string_view reader);

  /// The samples that the ranks of `group` have not compared yet.
  struct Batch {
    std::string bytes;
    std::vector<std::string> readers;
  };
  Batch take_for(const void* group);
  /// Once a difference has been reported, so that no other group reports it again.
  void forget();

  /// How many samples come after the first one that differs by more than rounding, if one does.
  static std::optional<size_t> find_difference(std::string_view left, std::string_view right);

 private:
  struct Sample {
    dispatch::WeakTensor tensor;
    int64_t version = 0;
    Identity use = 0;
    std::string reader;
    double tolerance = 0;
    at::Tensor numbers;  // where the tensor is, so that taking them waits for no device
  };

  std::mutex mutex_;
  std::deque<Sample> latest_;
  size_t count_ = 0;
  std::map<const void*, size_t> taken_;  // by group, the count so far
};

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
