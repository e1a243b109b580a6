// From loops to functions on a GPU, through NVRTC and the driver, which are found at run time.
#pragma once

#include <span>
#include <vector>

#include "headrace/codegen/cuda_emitter.h"

namespace headrace::codegen {

/// Whether HEADRACE_CUDA_KERNELS is 1. False, after one warning, if NVRTC or the driver is missing.
bool uses_cuda_kernels();

class CudaFunction {
 public:
  CudaFunction(void* context, void* function) : context_(context), function_(function) {}

  /// Queues the call on a `CUstream` of its device.
  void launch(const Loop& loop, const CudaCall& call, void* stream) const;

 private:
  void* context_;
  void* function_;
};

/// As `load_kernels`, for the primary context of one device, which is the one that PyTorch uses.
std::vector<CudaFunction> load_cuda_kernels(std::span<const Loop> loops, int device);

}  // namespace headrace::codegen
