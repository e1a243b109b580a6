// How one launch of a loop is shared out over a GPU's threads.
//
// A thread moves `width` neighbouring elements at a time, as one vector. A block is `groups` groups
// of `lanes` threads:
//
//                        a group takes            the block's groups take
//   pointwise            a vector for each lane   (there is one)
//   row reduction        a row                    neighbouring rows
//   with column sums     the same, of one term    the same columns of neighbouring terms
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

/// Every buffer of a launch starts at a multiple of this.
inline constexpr std::int64_t kCudaAlignment = 16;

struct GpuLimits {
  int multiprocessors = 1;
  std::int64_t shared_bytes = 0;  // the most that one block may ask for
};

/// All of a launch but its addresses. `sizes` and `strides` are as for a `KernelFunction`, and the
/// lists that follow them have an entry for each operand, in elements.
struct CudaShape {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> offsets;
  /// The outermost loops count the `terms` of any column sums. Those are added up in `parts`, whose
  /// sums lie `part_strides` apart.
  std::vector<std::int64_t> part_strides;
  std::int64_t terms = 1;
  std::int64_t parts = 1;
};

/// What a kernel's source depends on, besides its loop.
struct CudaTiling {
  int width = 1;
  int lanes = 1;
  int groups = 1;
  int vectors = 1;  // that each lane holds in registers
  /// The row is longer than the registers hold, so each pass takes it in rounds.
  bool streams = false;
  /// The inputs that a streamed row keeps between passes, as far as they fit in registers and
  /// shared memory.
  std::vector<int> stashed;
  bool has_tail = false;  // the innermost loop ends within a vector
  bool has_long_indices = false;
};

struct CudaGrid {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned shared_bytes = 0;
};

/// Where the tasks of a launch are: its rows or, if it reduces none, its vectors.
struct CudaTasks {
  std::vector<std::int64_t> sizes;  // the loops', with the innermost counted in vectors
  std::int64_t per_term = 1;
  std::int64_t tiles = 1;  // the blocks that share each part's tasks
  std::int64_t terms_per_part = 1;
  std::int64_t row_vectors = 1;
  std::int64_t stashed_vectors = 0;
  CudaGrid grid;
};

/// Enough to fill the GPU, unless moving their sums would add much to the launch's traffic. None of
/// them is empty. It does not read `shape.parts`.
std::int64_t choose_parts(const Loop& loop, const CudaShape& shape, const GpuLimits& limits);

CudaTiling choose_tiling(const Loop& loop, const CudaShape& shape, const GpuLimits& limits);

CudaTasks tasks_of(const Loop& loop, const CudaShape& shape, const CudaTiling& tiling,
                   const GpuLimits& limits);

}  // namespace headrace::codegen
