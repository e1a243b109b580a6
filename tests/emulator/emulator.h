// An H100 on the CPU: it builds generated CUDA with the host's compiler, and runs it in warps.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "headrace/codegen/gpu.h"

namespace headrace::emulator {

/// What one launch did, in bytes.
struct Traffic {
  const codegen::CudaKernel* kernel = nullptr;
  /// Each element that it reads or writes once, but for the parts of column sums.
  std::int64_t least = 0;
  /// All loads and stores, and the parts once more for summing them. An operand of up to half a
  /// megabyte counts once, since it stays in the cache.
  std::int64_t moved = 0;
  std::int64_t narrow = 0;  // of those, the ones in accesses of less than 16 bytes
};

class EmulatedGpu final : public codegen::Gpu {
 public:
  [[nodiscard]] codegen::GpuLimits limits() const override {
    return {.multiprocessors = 132, .shared_bytes = 232'448};
  }
  /// A launch throws for a misaligned access, too much shared memory and divergent barriers.
  std::vector<const codegen::CudaFunction*> load(
      std::span<const codegen::CudaKernel> kernels) override;

  std::vector<Traffic> launches;
  bool skips_last_block = false;  // a fault, for the first launch's check to find

 private:
  std::map<std::string, std::unique_ptr<codegen::CudaFunction>> functions_;
};

}  // namespace headrace::emulator
