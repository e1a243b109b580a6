// From a loop to CUDA source that needs no header.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/codegen/cuda_prelude.h"
#include "headrace/codegen/cuda_tiling.h"
#include "headrace/codegen/loop.h"

namespace headrace::codegen {

// How each instruction and type of a loop is written in CUDA.

/// The type of an element in memory. That of a value is `name_of(type)`.
std::string_view cuda_element_type(Type type);

/// As `cpp_expression`.
std::string cuda_expression(const Instruction& instruction);

struct CudaKernel {
  std::string name;        // unique to the definition and the prelude
  std::string definition;  // a `__global__` function whose one parameter is `cuda_arguments`
};

/// It writes each part's column sums, and does not add to what is there. Throws `ArgumentError`
/// for a malformed loop.
CudaKernel emit_cuda(const Loop& loop, const CudaTiling& tiling);

/// A whole source file. It must be compiled with contraction off.
std::string cuda_source_file(std::span<const CudaKernel> kernels,
                             std::string_view intrinsics = cuda_intrinsics());

/// The first are the operands' offsets in bytes, to which the caller adds their buffers' addresses.
/// An iota has no buffer.
std::vector<std::int64_t> cuda_arguments(const Loop& loop, const CudaShape& shape,
                                         const CudaTiling& tiling, const CudaTasks& tasks,
                                         std::span<const double> scalars);

}  // namespace headrace::codegen
