// Runs a generated kernel: on the CPU over ATen's threads, or on a GPU's current stream.
#pragma once

#include <c10/core/Device.h>

#include <span>
#include <string>
#include <vector>

#include "headrace/codegen/gpu.h"
#include "headrace/compile/arena.h"
#include "headrace/compile/kernel_plan.h"
#include "headrace/compile/launch.h"

namespace headrace::compile {

// What runs generated kernels on each device.

/// Null unless the device runs CUDA kernels.
codegen::Gpu* gpu_of(c10::Device device);

/// Has `gpu` run the kernels that are compiled from now on for devices of this type, whose memory
/// it must be able to reach. Null undoes that.
void set_gpu(c10::DeviceType type, codegen::Gpu* gpu);

/// False, after one warning, where a compiler is missing.
bool has_kernels(c10::Device device);

// Runs a kernel on the CPU, shared out over ATen's threads.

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

// Queues a kernel on PyTorch's current stream of a GPU.

class GpuLaunch {
 public:
  /// One for each of the plan's launches, to which they refer. Their column sums have equally many
  /// parts.
  static std::vector<GpuLaunch> of(const graph::Graph& graph, const KernelPlan& plan,
                                   const codegen::GpuLimits& limits);

  [[nodiscard]] codegen::CudaKernel kernel() const { return emit_cuda(launch_->loop, tiling_); }
  /// To that of `kernel`, before it runs.
  void link(const codegen::CudaFunction* function) { function_ = function; }

  [[nodiscard]] int64_t parts() const { return shape_.parts; }
  /// The same for launches that compute the same on the same device, wherever their buffers are.
  [[nodiscard]] std::string identity() const;

  /// Each buffer starts at a multiple of `kCudaAlignment`.
  void run(std::span<const Buffer> buffers, c10::Device device) const;

 private:
  GpuLaunch(const Launch& launch, const codegen::CudaShape& shape,
            const codegen::GpuLimits& limits);

  const Launch* launch_;
  codegen::CudaShape shape_;
  codegen::CudaTiling tiling_;
  codegen::CudaTasks tasks_;
  std::vector<int64_t> arguments_;
  const codegen::CudaFunction* function_ = nullptr;
};

}  // namespace headrace::compile
