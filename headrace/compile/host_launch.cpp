#include "headrace/compile/host_launch.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <numeric>

#include "headrace/codegen/opcodes.h"
#include "headrace/codegen/staging.h"

namespace headrace::compile {
namespace {

// Fewer points than this are not worth another thread.
constexpr int64_t kKernelGrain = 32768;
// So many columns' sums stay in the cache while a block of terms is added to them.
constexpr int64_t kTilePoints = 16384;

}  // namespace

HostLaunch::HostLaunch(const Launch& launch, int64_t terms, codegen::KernelFunction function)
    : launch_(&launch),
      function_(function),
      strides_(launch.strides()),
      scratch_bytes_(codegen::scratch_bytes(launch.loop, launch.sizes)),
      points_(c10::multiply_integers(launch.sizes)),
      unit_(codegen::reduces_rows(launch.loop.body) ? launch.row_size() : 1),
      terms_(terms) {
  if (codegen::sums_columns(launch.loop))
    tile_ = std::min(points_ / terms_, at::divup(kTilePoints, unit_) * unit_);
  for (const Walk& walk : launch.operands) {
    if (walk.value != kPositions) continue;
    int64_t last = walk.offset;
    for (size_t d = 0; d < launch.sizes.size(); ++d)
      last += (launch.sizes[d] - 1) * walk.strides[d];
    positions_.resize(std::max<size_t>(positions_.size(), last + 1));
  }
  std::iota(positions_.begin(), positions_.end(), 0);
}

void HostLaunch::run(std::span<const Buffer> buffers, Arena& arena) const {
  const Numbers numbers = launch_->numbers(buffers);
  const int64_t tiles = tile_ > 0 ? at::divup(points_ / terms_, tile_) : 0;
  const int64_t tasks = tile_ > 0 ? tiles * codegen::count_blocks(terms_) : points_ / unit_;
  at::parallel_for(0, tasks, at::divup(kKernelGrain, points_ / tasks),
                   [&](int64_t begin, int64_t end) {
                     at::Tensor scratch;
                     if (scratch_bytes_ > 0) {
                       scratch = arena.allocate(
                           graph::TensorType::contiguous({scratch_bytes_}, c10::kByte, c10::kCPU));
                     }
                     const auto addresses = [&](int64_t block) {
                       Addresses data = launch_->addresses(buffers, block, positions_.data());
                       if (scratch.defined()) data.push_back(scratch.mutable_data_ptr());
                       return data;
                     };
                     if (tile_ == 0) {
                       run_points(addresses(0), numbers, begin * unit_, end * unit_);
                       return;
                     }
                     for (int64_t task = begin; task < end; ++task)
                       run_tile(addresses(task / tiles), numbers, task / tiles, task % tiles);
                   });
}

void HostLaunch::run_points(const Addresses& data, const Numbers& numbers, int64_t begin,
                            int64_t end) const {
  function_(data.data(), launch_->sizes.data(), strides_.data(), numbers.data(), begin, end);
}

void HostLaunch::run_tile(const Addresses& data, const Numbers& numbers, int64_t block,
                          int64_t tile) const {
  const int64_t width = points_ / terms_;
  const int64_t first = block * codegen::kTermsPerBlock;
  const int64_t last = std::min(first + codegen::kTermsPerBlock, terms_);
  if (tile_ == width) {
    run_points(data, numbers, first * width, last * width);
    return;
  }
  for (int64_t term = first; term < last; ++term) {
    run_points(data, numbers, (term * width) + (tile * tile_),
               (term * width) + std::min((tile + 1) * tile_, width));
  }
}

}  // namespace headrace::compile
