#include "headrace/compile/gpu_launch.h"

#include <algorithm>
#include <bit>

#include "headrace/codegen/shared_library.h"

namespace headrace::compile {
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
