// A GPU, as something that builds and runs generated kernels.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/codegen/cuda_emitter.h"

namespace headrace::codegen {

class CudaFunction {
 public:
  CudaFunction() = default;
  CudaFunction(const CudaFunction&) = delete;
  CudaFunction& operator=(const CudaFunction&) = delete;
  virtual ~CudaFunction() = default;

  /// Queues a call with these `cuda_arguments` on a `CUstream` of its device.
  virtual void launch(const CudaGrid& grid, std::span<const std::int64_t> arguments,
                      void* stream) const = 0;
};

/// Any thread may call it.
class Gpu {
 public:
  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  [[nodiscard]] virtual GpuLimits limits() const = 0;
  /// One function per kernel, valid as long as the GPU. Equal kernels share one.
  virtual std::vector<const CudaFunction*> load(std::span<const CudaKernel> kernels) = 0;
};

/// The device with that index, through NVRTC and the driver, which are found at run time. Null,
/// after one warning, if they are missing or cannot build for it.
Gpu* find_gpu(int ordinal);

}  // namespace headrace::codegen
