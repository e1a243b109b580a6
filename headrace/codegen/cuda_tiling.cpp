#include "headrace/codegen/cuda_tiling.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <numeric>

#include "headrace/codegen/loop.h"
#include "headrace/codegen/source_writer.h"
#include "headrace/codegen/staging.h"

namespace headrace::codegen {
namespace {

using std::int64_t;

constexpr int64_t kWarp = 32;
constexpr int64_t kWidestVector = 8;
constexpr int64_t kMostVectors = 4;
constexpr int64_t kBlockThreads = 256;
// A thread of a block this large may have 128 registers. Half are for the operands.
constexpr int64_t kLargeBlockThreads = 512;
constexpr int64_t kOperandRegisters = 64;
// A thread of the largest block has only 64 in all.
constexpr int64_t kLargestBlockThreads = 1024;
constexpr int64_t kStreamedRegisters = 16;
// So many on each multiprocessor hide the memory's latency.
constexpr int64_t kBusyThreads = 1024;
// Writing and reading the parts' sums adds at most one byte to so many.
constexpr int64_t kBytesPerPartByte = 25;

int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

int64_t power_above(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
}

int64_t power_below(int64_t count) { return power_above(std::max<int64_t>(count, 1) + 1) / 2; }

int64_t product_of(std::span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

class Tiler {
 public:
  Tiler(const Loop& loop, const CudaShape& shape, const GpuLimits& limits)
      : loop_(loop),
        shape_(shape),
        limits_(limits),
        operands_(named_operands(loop)),
        reduces_(reduces_rows(loop.body)),
        outer_(loop.depth - (reduces_ ? loop.row_depth : 0)) {
    std::erase_if(operands_, [&](const NamedOperand& each) { return each.is_iota; });
  }

  [[nodiscard]] CudaTiling tiling() const {
    CudaTiling tiling{.width = width(), .has_long_indices = has_long_indices()};
    tiling.has_tail = shape_.sizes.back() % tiling.width != 0;
    if (reduces_) {
      tile_rows(tiling);
    } else if (sums_columns(loop_)) {
      tile_columns(tiling);
    } else {
      tiling.lanes = kBlockThreads;
    }
    return tiling;
  }

  [[nodiscard]] CudaTasks tasks(const CudaTiling& tiling) const {
    CudaTasks tasks = count_tasks(tiling.width);
    const int64_t rows_per_block = sums_columns(loop_) ? 1 : tiling.groups;
    tasks.tiles = divide_up(tasks.per_term, reduces_ ? rows_per_block : tiling.lanes);
    tasks.terms_per_part = divide_up(shape_.terms, shape_.parts);
    int64_t bytes = 0;
    for (const int input : tiling.stashed)
      bytes += tiling.width * bytes_of(loop_.inputs[input].type);
    if (bytes > 0) {  // a multiple of the alignment, so that each input's stash is aligned
      const int64_t room = (limits_.shared_bytes - exchanged_bytes()) / bytes / kCudaAlignment;
      const int64_t rest =
          std::max<int64_t>(tasks.row_vectors - (tiling.vectors * tiling.lanes), 0);
      tasks.stashed_vectors = kCudaAlignment * std::min(room, divide_up(rest, kCudaAlignment));
    }
    tasks.grid = {.blocks = static_cast<unsigned>(tasks.tiles * shape_.parts),
                  .threads = static_cast<unsigned>(tiling.lanes * tiling.groups),
                  .shared_bytes = static_cast<unsigned>(tasks.stashed_vectors * bytes)};
    return tasks;
  }

  [[nodiscard]] int64_t parts() const {
    if (!sums_columns(loop_)) return 1;
    int64_t term_bytes = 0;
    int64_t part_bytes = 0;
    for (const NamedOperand& operand : operands_) {
      if (operand.accumulates) part_bytes += 2 * bytes_of(operand.type);
      if (is_vector(operand) && stride(operand, 0) != 0) term_bytes += bytes_of(operand.type);
    }
    const CudaTiling tiled = tiling();
    const int64_t threads = int64_t{tiled.lanes} * tiled.groups * tasks(tiled).tiles;
    int64_t parts = std::min({divide_up(limits_.multiprocessors * kBusyThreads, threads),
                              shape_.terms * term_bytes / (kBytesPerPartByte * part_bytes),
                              shape_.terms / tiled.groups});
    if (parts > limits_.multiprocessors) parts -= parts % limits_.multiprocessors;
    return divide_up(shape_.terms, divide_up(shape_.terms, std::max<int64_t>(parts, 1)));
  }

 private:
  static bool is_vector(const NamedOperand& operand) {
    return operand.access == Access::contiguous || operand.access == Access::strided;
  }
  [[nodiscard]] int64_t stride(const NamedOperand& operand, int loop) const {
    return shape_.strides[(operand.index * loop_.depth) + loop];
  }

  // The shared memory through which a block's warps reduce a row.
  [[nodiscard]] int64_t exchanged_bytes() const {
    int64_t bytes = kCudaAlignment;
    for (const Instruction& instruction : loop_.body) {
      if (is_reduction(instruction.opcode))
        bytes += kLargestBlockThreads / kWarp * bytes_of(instruction.type);
    }
    return bytes;
  }

  // For one vector of each input and each column sum.
  [[nodiscard]] int64_t registers(int64_t width) const {
    int64_t count = 0;
    for (const NamedOperand& operand : operands_) {
      if (is_vector(operand) && (operand.is_input || operand.accumulates))
        count += divide_up(width * bytes_of(operand.type), 4);
    }
    return std::max<int64_t>(count, 1);
  }

  [[nodiscard]] bool is_aligned(const NamedOperand& operand, int64_t width) const {
    int64_t common = std::gcd(shape_.offsets[operand.index], shape_.part_strides[operand.index]);
    for (int d = 0; d + 1 < loop_.depth; ++d) common = std::gcd(common, stride(operand, d));
    return common % std::min(width, kCudaAlignment / bytes_of(operand.type)) == 0;
  }

  // The narrowest type then moves 128 bits at a time, and bytes 64.
  [[nodiscard]] int width() const {
    int64_t width = 1;
    for (const NamedOperand& operand : operands_) {
      if (operand.access == Access::contiguous)
        width = std::max(width, std::min(kCudaAlignment / bytes_of(operand.type), kWidestVector));
    }
    const auto fits = [&](const NamedOperand& operand) {
      return operand.access != Access::contiguous || is_aligned(operand, width);
    };
    while (width > 1 && (width > shape_.sizes.back() || registers(width) > kOperandRegisters ||
                         !std::ranges::all_of(operands_, fits))) {
      width /= 2;
    }
    return static_cast<int>(width);
  }

  [[nodiscard]] bool has_long_indices() const {
    int64_t most = product_of(shape_.sizes);
    for (size_t i = 0; i < shape_.offsets.size(); ++i) {
      int64_t last = shape_.offsets[i] + (shape_.parts * shape_.part_strides[i]);
      for (int d = 0; d < loop_.depth; ++d)
        last += (shape_.sizes[d] - 1) * shape_.strides[(i * loop_.depth) + d];
      most = std::max(most, last);
    }
    // The threads past the end count on.
    return most > std::numeric_limits<std::int32_t>::max() -
                      (kLargestBlockThreads * kMostVectors * kWidestVector);
  }

  [[nodiscard]] CudaTasks count_tasks(int64_t width) const {
    CudaTasks tasks{.sizes = shape_.sizes};
    tasks.sizes.back() = divide_up(tasks.sizes.back(), width);
    tasks.per_term = product_of(std::span(tasks.sizes).first(outer_)) / shape_.terms;
    tasks.row_vectors = product_of(std::span(tasks.sizes).subspan(outer_));
    return tasks;
  }

  void tile_rows(CudaTiling& tiling) const {
    const int64_t count = count_tasks(tiling.width).row_vectors;
    const int64_t each = registers(tiling.width);
    int64_t kept = 0;
    for (const int value : stage(loop_).kept)
      kept += tiling.width * bytes_of(loop_.body[value].type) / 4;
    const int64_t most = std::clamp<int64_t>(kOperandRegisters / (each + kept), 1, kMostVectors);
    const int64_t lanes =
        std::max(power_above(divide_up(count, most)), std::min(power_below(count), kWarp));
    if (lanes > kLargeBlockThreads) {
      stream_rows(tiling, count, each);
      return;
    }
    const int64_t threads = sums_columns(loop_) ? kLargeBlockThreads : kBlockThreads;
    tiling.lanes = static_cast<int>(lanes);
    tiling.vectors = static_cast<int>(divide_up(count, lanes));
    tiling.groups = static_cast<int>(std::max<int64_t>(threads / lanes, 1));
  }

  void stream_rows(CudaTiling& tiling, int64_t count, int64_t registers) const {
    std::vector<int> passes(loop_.inputs.size());
    for (const Pass& pass : stage(loop_, /*keeps_costly=*/false).passes) {
      for (const int value : pass.loads) ++passes[loop_.body[value].a];
    }
    int64_t bytes = 0;
    for (const NamedOperand& operand : operands_) {
      // What all rows read stays in the cache.
      const bool is_shared = outer_ > 0 && stride(operand, outer_ - 1) == 0;
      if (!operand.is_input || !is_vector(operand) || passes[operand.index] < 2 || is_shared)
        continue;
      tiling.stashed.push_back(operand.index);
      bytes += count * tiling.width * bytes_of(operand.type);
    }
    // A block that has a multiprocessor to itself must be large enough to keep it busy.
    const bool is_alone = 2 * bytes > limits_.shared_bytes && registers <= kStreamedRegisters;
    tiling.streams = true;
    tiling.lanes = is_alone ? kLargestBlockThreads : kLargeBlockThreads;
    tiling.vectors =
        static_cast<int>(std::clamp<int64_t>(kStreamedRegisters / registers, 1, kMostVectors));
  }

  // Groups take different terms only as far as the columns alone would not fill the GPU.
  void tile_columns(CudaTiling& tiling) const {
    const int64_t count = count_tasks(tiling.width).per_term;
    const int64_t fewest_lanes = std::min(power_above(count), kWarp);
    const int64_t groups = power_below(std::min({limits_.multiprocessors * kBusyThreads / count,
                                                 shape_.terms, kLargeBlockThreads / fewest_lanes}));
    tiling.groups = static_cast<int>(groups);
    tiling.lanes = static_cast<int>(std::max(fewest_lanes, kBlockThreads / groups));
  }

  const Loop& loop_;
  const CudaShape& shape_;
  GpuLimits limits_;
  std::vector<NamedOperand> operands_;  // those in memory
  bool reduces_;
  int outer_;  // how many loops are outside a task
};

}  // namespace

int64_t choose_parts(const Loop& loop, const CudaShape& shape, const GpuLimits& limits) {
  return Tiler(loop, shape, limits).parts();
}

CudaTiling choose_tiling(const Loop& loop, const CudaShape& shape, const GpuLimits& limits) {
  return Tiler(loop, shape, limits).tiling();
}

CudaTasks tasks_of(const Loop& loop, const CudaShape& shape, const CudaTiling& tiling,
                   const GpuLimits& limits) {
  return Tiler(loop, shape, limits).tasks(tiling);
}

}  // namespace headrace::codegen
