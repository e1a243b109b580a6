// Runs a kernel on the CPU, shared out over ATen's threads.
#pragma once

#include <span>
#include <vector>

#include "headrace/compile/arena.h"
#include "headrace/compile/launch.h"

namespace headrace::compile {

/// How the work is shared out changes no result.
class HostLaunch {
 public:
  /// Refers to `launch`, whose column sums have `terms` terms.
  HostLaunch(const Launch& launch, int64_t terms, codegen::KernelFunction function);

  void run(std::span<const Buffer> buffers, Arena& arena) const;

 private:
  void run_points(const Addresses& data, const Numbers& numbers, int64_t begin, int64_t end) const;
  void run_tile(const Addresses& data, const Numbers& numbers, int64_t block, int64_t tile) const;

  const Launch* launch_;
  codegen::KernelFunction function_;
  std::vector<int64_t> strides_;
  int64_t scratch_bytes_;
  int64_t points_;
  int64_t unit_;  // how many points cannot be parted
  int64_t terms_;
  std::vector<int32_t> positions_;  // the buffer of `kPositions`
  int64_t tile_ = 0;  // if it sums columns, how many points of each term one task takes
};

}  // namespace headrace::compile
