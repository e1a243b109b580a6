#include "headrace/compile/kernel_step.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "headrace/codegen/kernels.h"
#include "headrace/codegen/loop.h"
#include "headrace/compile/launchers.h"

namespace headrace::compile {
namespace {

using graph::TensorType;
using graph::ValueId;

char* address_of(const at::Tensor& tensor) {
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
}

}  // namespace

KernelStep::KernelStep(const graph::Graph& graph, std::vector<graph::NodeId> nodes, KernelPlan plan)
    : graph_(graph), nodes_(std::move(nodes)), plan_(std::move(plan)) {
  for (const KernelPlan::Stored& stored : plan_.stored) writes.push_back(stored.value);
  for (const Launch& launch : plan_.launches) {
    for (const Walk& input : std::span(launch.operands).first(launch.loop.inputs.size())) {
      if (input.value != kPositions && std::ranges::count(reads, input.value) == 0)
        reads.push_back(input.value);
    }
  }
  for (const KernelPlan::Stored& stored : plan_.stored) {
    Destination& destination = destinations.emplace_back();
    if (stored.sums_columns) {
      destination.home = Home::unplanned;
      continue;
    }
    std::ranges::copy_if(reads, std::back_inserter(destination.donors),
                         [&](ValueId input) { return may_overwrite(input, stored.value); });
  }
  for (const Launch& launch : plan_.launches) {
    for (const Scalar& scalar : launch.scalars) {
      if (scalar.value != graph::kBlank && std::ranges::count(reads, scalar.value) == 0)
        reads.push_back(scalar.value);
    }
  }
}

void KernelStep::link(std::span<KernelStep* const> steps) {
  std::unordered_map<c10::Device, std::vector<KernelStep*>> by_device;
  for (KernelStep* step : steps) by_device[step->device()].push_back(step);
  for (const auto& [device, own] : by_device) {
    codegen::Gpu* gpu = gpu_of(device);
    gpu != nullptr ? link_on(*gpu, own) : link_on_host(own);
  }
}

void KernelStep::link_on_host(std::span<KernelStep* const> steps) {
  std::vector<codegen::Loop> loops;
  for (KernelStep* step : steps) {
    for (const Launch& launch : step->plan_.launches) loops.push_back(launch.loop);
  }
  const std::vector<codegen::KernelFunction> functions = codegen::load_kernels(loops);
  auto function = functions.begin();
  for (KernelStep* step : steps) {
    step->verdict_ = Verdict::agrees;
    for (const Launch& launch : step->plan_.launches)
      step->host_launches_.emplace_back(launch, step->plan_.terms, *function++);
  }
}

void KernelStep::link_on(codegen::Gpu& gpu, std::span<KernelStep* const> steps) {
  std::vector<codegen::CudaKernel> kernels;
  for (KernelStep* step : steps) {
    step->gpu_launches_ = GpuLaunch::of(step->graph_, step->plan_, gpu.limits());
    for (const GpuLaunch& launch : step->gpu_launches_) kernels.push_back(launch.kernel());
  }
  const std::vector<const codegen::CudaFunction*> functions = gpu.load(kernels);
  auto function = functions.begin();
  for (KernelStep* step : steps) {
    for (GpuLaunch& launch : step->gpu_launches_) launch.link(*function++);
  }
}

// If each read of an element comes at the moment when the output's is written.
bool KernelStep::may_overwrite(ValueId input, ValueId output) const {
  const TensorType& old = graph_.type(input);
  const TensorType& type = graph_.type(output);
  if (old.dtype != type.dtype || old.extent_bytes() != type.extent_bytes()) return false;
  return std::ranges::all_of(plan_.launches, [&](const Launch& launch) {
    for (size_t i = 0; i < launch.loop.inputs.size(); ++i) {
      Walk walk = launch.operands[i];
      if (std::exchange(walk.value, output) != input) continue;
      if (std::ranges::count(walk.strides, 0) > 0 ||
          std::ranges::count(launch.operands, walk) == 0 ||
          codegen::bytes_of(launch.loop.inputs[i].type) != type.item_bytes()) {
        return false;
      }
    }
    return true;
  });
}

// A column sum has a row for each part of its terms.
TensorType KernelStep::buffer_type(size_t output) const {
  const TensorType& type = graph_.type(writes[output]);
  if (!plan_.stored[output].sums_columns) return type;
  const int64_t parts =
      gpu_launches_.empty() ? codegen::count_blocks(plan_.terms) : gpu_launches_[0].parts();
  return TensorType::contiguous({parts, type.numel()}, at::toOpMathType(type.dtype), type.device);
}

bool KernelStep::is_aligned(const at::Tensor& tensor) const {
  return gpu_launches_.empty() ||
         std::bit_cast<intptr_t>(address_of(tensor)) % codegen::kCudaAlignment == 0;
}

// An argument may be a view that starts anywhere.
Buffer KernelStep::buffer_of(ValueId value, const at::Tensor& tensor, Outputs& copies) const {
  return {value, address_of(is_aligned(tensor) ? tensor
                                               : copies.emplace_back(dispatch::snapshot(tensor)))};
}

at::Tensor KernelStep::make_output(Machine& machine, size_t index) const {
  if (plan_.stored[index].sums_columns) {
    at::Tensor parts = machine.context().arena->allocate(buffer_type(index));
    if (gpu_launches_.empty()) std::memset(parts.mutable_data_ptr(), 0, parts.nbytes());
    return parts;
  }
  const TensorType& type = graph_.type(writes[index]);
  for (const ValueId value : destinations[index].donors) {
    if (machine.get(value).defined() && machine.can_reuse(value) && is_aligned(machine.get(value)))
      return graph::read_as(machine.take(value), type);
  }
  return machine.allocate(writes[index], type);
}

// Replaces each of `outputs` that is the parts of a column sum with that sum.
void KernelStep::launch(Buffers buffers, Outputs& outputs, Arena& arena) const {
  for (size_t i = 0; i < writes.size(); ++i) {
    const at::Tensor& output = outputs[i];
    buffers.push_back({writes[i], address_of(output),
                       plan_.stored[i].sums_columns ? output.size(1) * output.element_size() : 0});
  }
  for (const HostLaunch& launch : host_launches_) launch.run(buffers, arena);
  for (const GpuLaunch& launch : gpu_launches_) launch.run(buffers, device());
  for (size_t i = 0; i < writes.size(); ++i) {
    if (plan_.stored[i].sums_columns) outputs[i] = finish_sum(i, outputs[i], arena);
  }
}

at::Tensor KernelStep::finish_sum(size_t index, const at::Tensor& parts, Arena& arena) const {
  const TensorType& type = graph_.type(writes[index]);
  at::Tensor sum = parts;
  if (parts.size(0) > 1) {
    sum = arena.allocate(TensorType::contiguous({type.numel()}, parts.scalar_type(), type.device));
    at::sum_out(sum, parts, 0);
  }
  if (plan_.stored[index].divisor != 1) sum.div_(plan_.stored[index].divisor);
  TensorType wide = type;
  wide.dtype = sum.scalar_type();
  sum = graph::read_as(sum, wide);
  return wide == type ? sum : arena.allocate(type).copy_(sum);
}

// Identical layers share one check.
KernelStep::Verdict KernelStep::check(const graph::Tensors& inputs, Arena& arena) const {
  static std::mutex mutex;
  static std::unordered_map<std::string, Verdict> verdicts;
  std::string identity;
  for (const GpuLaunch& launch : gpu_launches_) identity += launch.identity();
  std::unique_lock lock(mutex);
  Verdict& known = verdicts[identity];
  if (known != Verdict::unchecked) return known;
  const bool agrees = agrees_with_aten(fused(), inputs, [&](const graph::Tensors& given) {
    Buffers buffers;
    Outputs copies;
    Outputs outputs;
    for (size_t i = 0; i < reads.size(); ++i)
      buffers.push_back(buffer_of(reads[i], given[i], copies));
    for (size_t i = 0; i < writes.size(); ++i) {  // what is not written then shows, as NaN or -1
      dispatch::bytes_of(outputs.emplace_back(arena.allocate(buffer_type(i)))).fill_(255);
    }
    launch(std::move(buffers), outputs, arena);
    return graph::Tensors(outputs.begin(), outputs.end());
  });
  const Verdict verdict = known = agrees ? Verdict::agrees : Verdict::differs;
  lock.unlock();  // the warning handler may wait for a lock of its own, such as Python's
  if (!agrees) {
    std::vector<std::string_view> names;
    names.reserve(nodes_.size());
    for (const graph::NodeId id : nodes_) names.push_back(graph_.nodes[id].name());
    warn(concat("The generated kernel for ", join(names), " differs from ATen on ", device(),
                ", so ATen will run these operators, unfused and slower. Please report it."));
  }
  return verdict;
}

void KernelStep::run(Machine& machine) const {
  Arena& arena = *machine.context().arena;
  if (verdict_ != Verdict::agrees) {
    graph::Tensors inputs;
    inputs.reserve(reads.size());
    for (const ValueId value : reads) inputs.push_back(machine.get(value));
    if (verdict_ == Verdict::unchecked) verdict_ = check(inputs, arena);
    if (verdict_ == Verdict::differs) {
      graph::Tensors outputs = fused().run_unfused(inputs);
      for (size_t i = 0; i < writes.size(); ++i) machine.set(writes[i], std::move(outputs[i]));
      return;
    }
  }
  Buffers buffers;
  Outputs copies;
  Outputs outputs;
  for (const ValueId value : reads) buffers.push_back(buffer_of(value, machine.get(value), copies));
  for (size_t i = 0; i < writes.size(); ++i) outputs.push_back(make_output(machine, i));
  launch(std::move(buffers), outputs, arena);
  for (size_t i = 0; i < writes.size(); ++i) machine.set(writes[i], std::move(outputs[i]));
}

std::string KernelStep::text(const graph::Printer& print) const {
  std::string text = concat(print.values(writes), " = kernel");
  for (const Launch& launch : plan_.launches) text += concat(" [", join(launch.sizes), "]");
  text += " {";
  for (const graph::NodeId id : nodes_) text += "\n    " + print.node(graph_.nodes[id]);
  return text + "\n  }";
}

}  // namespace headrace::compile
