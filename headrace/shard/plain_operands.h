// A plain tensor that meets a sharded one counts as replicated. Each rank takes a few sums of it,
// and these samples travel with the next collective, which fails if they differ.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/dispatch/phantom.h"
#include "headrace/shard/identity.h"

namespace headrace::shard {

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

}  // namespace headrace::shard
