// From a loop to CUDA source that needs no header.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

/// Threads in a block: a power of two, and no more than this.
inline constexpr int kCudaThreads = 256;

struct CudaKernel {
  std::string name;        // unique to the definition and the prelude
  std::string definition;  // a `__global__` function whose one parameter is `cuda_arguments`
};

/// Any grid computes the whole nest, and gives the same bits. Throws `ArgumentError` for a
/// malformed loop.
CudaKernel emit_cuda(const Loop& loop);

/// A whole source file. It must be compiled with contraction off.
std::string cuda_source_file(std::span<const CudaKernel> kernels);

/// As for a `KernelFunction`. The outermost loops count the `terms` of any column sums, and the
/// sums of block b of them go `b * block_bytes[i]` past `data[i]`.
struct CudaCall {
  std::span<void* const> data;
  std::span<const std::int64_t> block_bytes;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
  std::span<const double> scalars;
  std::int64_t terms = 1;
};

std::vector<std::int64_t> cuda_arguments(const CudaCall& call);

/// How many blocks of `kCudaThreads` the call can keep busy.
unsigned cuda_blocks(const Loop& loop, const CudaCall& call);

}  // namespace headrace::codegen
