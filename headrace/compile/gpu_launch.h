// Queues a kernel on PyTorch's current stream of a GPU.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "headrace/codegen/gpu.h"
#include "headrace/compile/kernel_plan.h"

namespace headrace::compile {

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
