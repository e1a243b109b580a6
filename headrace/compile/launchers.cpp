#include "headrace/compile/launchers.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <numeric>

#include "headrace/codegen/kernels.h"
#include "headrace/codegen/loop.h"
#include "headrace/codegen/shared_library.h"
#include "headrace/codegen/staging.h"

namespace headrace::compile {
namespace {

std::array<std::atomic<codegen::Gpu*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> chosen_gpus;

}  // namespace

codegen::Gpu* gpu_of(c10::Device device) {
  if (codegen::Gpu* chosen = chosen_gpus.at(static_cast<size_t>(device.type()))) return chosen;
  return device.is_cuda() ? codegen::find_gpu(device.index()) : nullptr;
}

void set_gpu(c10::DeviceType type, codegen::Gpu* gpu) {
  chosen_gpus.at(static_cast<size_t>(type)) = gpu;
}

bool has_kernels(c10::Device device) {
  return gpu_of(device) != nullptr || (device.is_cpu() && codegen::can_build_kernels());
}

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

namespace {

// Through LibTorch's stable C interface, since its C++ one needs CUDA's headers.
void* current_stream_of(c10::Device device) {
  if (!device.is_cuda()) return nullptr;
  static const codegen::SharedLibrary torch({"libtorch_cuda.so"});
  void* stream = nullptr;
  if (torch.call("aoti_torch_get_current_cuda_stream", int{device.index()}, &stream) != 0)
    fail("PyTorch has no current stream for ", device, '.');
  return stream;
}

codegen::CudaShape shape_of(const graph::Graph& graph, const KernelPlan& plan,
                            const Launch& launch) {
  codegen::CudaShape shape{.sizes = {launch.sizes.begin(), launch.sizes.end()},
                           .strides = launch.strides(),
                           .terms = plan.terms};
  for (const Walk& operand : launch.operands) {
    const auto stored = std::ranges::find(plan.stored, operand.value, &KernelPlan::Stored::value);
    const bool is_sum = stored != plan.stored.end() && stored->sums_columns;
    shape.offsets.push_back(operand.offset);
    shape.part_strides.push_back(is_sum ? graph.type(operand.value).numel() : 0);
  }
  return shape;
}

}  // namespace

std::vector<GpuLaunch> GpuLaunch::of(const graph::Graph& graph, const KernelPlan& plan,
                                     const codegen::GpuLimits& limits) {
  std::vector<codegen::CudaShape> shapes;
  int64_t parts = plan.terms;
  for (const Launch& launch : plan.launches) {
    shapes.push_back(shape_of(graph, plan, launch));
    parts = std::min(parts, choose_parts(launch.loop, shapes.back(), limits));
  }
  std::vector<GpuLaunch> launches;
  for (codegen::CudaShape& shape : shapes) {
    shape.parts = parts;
    launches.push_back({plan.launches[launches.size()], shape, limits});
  }
  return launches;
}

GpuLaunch::GpuLaunch(const Launch& launch, const codegen::CudaShape& shape,
                     const codegen::GpuLimits& limits)
    : launch_(&launch),
      shape_(shape),
      tiling_(choose_tiling(launch.loop, shape, limits)),
      tasks_(tasks_of(launch.loop, shape, tiling_, limits)),
      arguments_(cuda_arguments(launch.loop, shape, tiling_, tasks_, launch.numbers({}))) {}

std::string GpuLaunch::identity() const { return concat(function_, ' ', join(arguments_), ';'); }

void GpuLaunch::run(std::span<const Buffer> buffers, c10::Device device) const {
  const bool has_numbers = std::ranges::any_of(
      launch_->scalars, [](const Scalar& each) { return each.value != graph::kBlank; });
  std::vector<int64_t> words = has_numbers ? cuda_arguments(launch_->loop, shape_, tiling_, tasks_,
                                                            launch_->numbers(buffers))
                                           : arguments_;
  for (size_t i = 0; i < launch_->operands.size(); ++i) {
    const graph::ValueId value = launch_->operands[i].value;
    if (value != kPositions)
      words[i] += std::bit_cast<int64_t>(std::ranges::find(buffers, value, &Buffer::value)->data);
  }
  function_->launch(tasks_.grid, words, current_stream_of(device));
}

}  // namespace headrace::compile
