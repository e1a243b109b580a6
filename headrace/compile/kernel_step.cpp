#include "headrace/compile/kernel_step.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "headrace/codegen/kernels.h"
#include "headrace/codegen/opcodes.h"
#include "headrace/compile/cuda_launch.h"
#include "headrace/dispatch/interceptor.h"

namespace headrace::compile {
namespace {

using graph::TensorType;
using graph::ValueId;

int64_t last_element(const Walk& walk, const Launch& launch) {
  int64_t last = walk.offset;
  for (size_t d = 0; d < launch.sizes.size(); ++d) last += (launch.sizes[d] - 1) * walk.strides[d];
  return last;
}

size_t index_in(const std::vector<ValueId>& values, ValueId value) {
  return std::ranges::find(values, value) - values.begin();
}

}  // namespace

KernelStep::KernelStep(const graph::Graph& graph, std::vector<graph::NodeId> nodes, KernelPlan plan)
    : graph_(graph), nodes_(std::move(nodes)), plan_(std::move(plan)) {
  for (const KernelPlan::Stored& stored : plan_.stored) writes.push_back(stored.value);
  int64_t positions = 0;
  for (const Launch& launch : plan_.launches) {
    for (const Walk& input : std::span(launch.operands).first(launch.loop.inputs.size())) {
      if (input.value == kPositions) {
        positions = std::max(positions, last_element(input, launch) + 1);
      } else if (index_in(reads, input.value) == reads.size()) {
        reads.push_back(input.value);
      }
    }
  }
  if (positions > 0) {
    const dispatch::Bypass bypass;
    positions_ = at::arange(positions, at::dtype(c10::kLong).device(device()));
  }
  for (const ValueId output : writes) {
    std::ranges::copy_if(reads, std::back_inserter(donors_.emplace_back()),
                         [&](ValueId input) { return may_overwrite(input, output); });
  }
}

void KernelStep::link(std::span<KernelStep* const> steps) {
  std::unordered_map<c10::Device, std::vector<KernelStep*>> by_device;
  for (KernelStep* step : steps) by_device[step->device()].push_back(step);
  for (const auto& [device, own] : by_device) link_on(device, own);
}

void KernelStep::link_on(c10::Device device, std::span<KernelStep* const> steps) {
  std::vector<codegen::Loop> loops;
  std::vector<KernelStep*> owners;
  for (KernelStep* step : steps) {
    for (const Launch& launch : step->plan_.launches) loops.push_back(launch.loop);
    owners.resize(loops.size(), step);
  }
  auto owner = owners.begin();
  if (device.is_cuda()) {
    for (const codegen::CudaFunction& function :
         codegen::load_cuda_kernels(loops, device.index())) {
      (*owner++)->gpu_functions_.push_back(function);
    }
    return;
  }
  for (const codegen::KernelFunction function : codegen::load_kernels(loops)) {
    KernelStep& step = **owner++;
    step.launches_.emplace_back(step.plan_.launches[step.launches_.size()], step.plan_.terms,
                                function);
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

// For a column sum, zeros to gather each block of its terms in.
at::Tensor KernelStep::make_output(Machine& machine, size_t index) const {
  const TensorType& type = graph_.type(writes[index]);
  if (plan_.stored[index].sums_columns) {
    at::Tensor partial = machine.context().pool->allocate(
        TensorType::contiguous({codegen::count_blocks(plan_.terms), type.numel()},
                               at::toOpMathType(type.dtype), type.device));
    if (!type.device.is_cpu()) return partial.zero_();
    std::memset(partial.mutable_data_ptr(), 0, partial.nbytes());
    return partial;
  }
  for (const ValueId value : donors_[index]) {
    if (machine.get(value).defined() && machine.can_reuse(value)) {
      return graph::read_as(machine.take(value), type);
    }
  }
  return machine.context().pool->allocate(type);
}

at::Tensor KernelStep::finish_sum(Machine& machine, size_t index, const at::Tensor& partial) const {
  const TensorType& type = graph_.type(writes[index]);
  BufferPool& pool = *machine.context().pool;
  at::Tensor sum = partial;
  if (partial.size(0) > 1) {
    sum = pool.allocate(TensorType::contiguous({type.numel()}, partial.scalar_type(), type.device));
    at::sum_out(sum, partial, 0);
  }
  if (plan_.stored[index].divisor != 1) sum.div_(plan_.stored[index].divisor);
  TensorType wide = type;
  wide.dtype = sum.scalar_type();
  sum = graph::read_as(sum, wide);
  return wide == type ? sum : pool.allocate(type).copy_(sum);
}

void KernelStep::run(Machine& machine) const {
  c10::SmallVector<Buffer, 16> buffers;
  const auto add = [&](ValueId value, const at::Tensor& tensor, int64_t block_bytes = 0) {
    buffers.push_back(
        {value, static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), block_bytes});
  };
  for (const ValueId value : reads) add(value, machine.get(value));
  if (positions_.defined()) add(kPositions, positions_);
  for (size_t i = 0; i < writes.size(); ++i) {
    at::Tensor output = make_output(machine, i);
    add(writes[i], output,
        plan_.stored[i].sums_columns ? output.size(1) * output.element_size() : 0);
    machine.set(writes[i], std::move(output));
  }
  for (const HostLaunch& launch : launches_) launch.run(buffers, *machine.context().pool);
  for (size_t i = 0; i < gpu_functions_.size(); ++i) {
    launch_on_gpu(gpu_functions_[i], plan_.launches[i], plan_.terms, buffers, device().index());
  }
  for (size_t i = 0; i < writes.size(); ++i) {
    if (plan_.stored[i].sums_columns)
      machine.set(writes[i], finish_sum(machine, i, machine.take(writes[i])));
  }
}

std::string KernelStep::text(const graph::Printer& print) const {
  std::string text = concat(print.values(writes), " = kernel");
  for (const Launch& launch : plan_.launches) text += concat(" [", join(launch.sizes), "]");
  text += " {";
  for (const graph::NodeId id : nodes_) text += "\n    " + print.node(graph_.nodes[id]);
  return text + "\n  }";
}

}  // namespace headrace::compile
