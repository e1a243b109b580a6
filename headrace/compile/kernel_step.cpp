#include "headrace/compile/kernel_step.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

namespace headrace::compile {
namespace {

// Fewer elements than this are not worth another thread.
constexpr int64_t kKernelGrain = 32768;

codegen::Access access_of(int64_t stride) {
  if (stride == 0) return codegen::Access::broadcast;
  return stride == 1 ? codegen::Access::contiguous : codegen::Access::strided;
}

}  // namespace

KernelStep::KernelStep(const graph::Graph& graph, const Group& group,
                       c10::function_ref<bool(graph::ValueId)> is_needed)
    : graph_(graph), nodes_(group.nodes), sizes_(group.nest->sizes()) {
  loop_.depth = static_cast<int>(sizes_.size());
  for (const Pointwise& code : group.code) {
    const int result = append(code, *group.nest);
    computed_[code.output.value] = result;
    if (!is_needed(code.output.value)) continue;
    writes.push_back(code.output.value);
    loop_.outputs.push_back(result);
  }
}

int KernelStep::load(Input input) {
  const auto known = std::ranges::find(inputs_, input);
  if (known != inputs_.end()) return loads_[known - inputs_.begin()];
  loads_.push_back(static_cast<int>(loop_.body.size()));
  loop_.body.push_back(
      {.opcode = codegen::Opcode::load, .type = input.type, .a = static_cast<int>(inputs_.size())});
  loop_.inputs.push_back({.type = input.type, .access = access_of(input.strides.back())});
  strides_.insert(strides_.end(), input.strides.begin(), input.strides.end());
  reads.push_back(input.value);
  inputs_.push_back(std::move(input));
  return loads_.back();
}

int KernelStep::append(const Pointwise& code, const LoopNest& nest) {
  std::vector<int> placed;
  for (codegen::Instruction instruction : code.body) {
    if (instruction.opcode == codegen::Opcode::load) {
      const graph::Ref& ref = code.inputs[instruction.a];
      if (const auto found = computed_.find(ref.value); found != computed_.end()) {
        placed.push_back(found->second);
        continue;
      }
      if (reads_in_step(ref.type, code.output.type) &&
          ref.type.dtype == graph_.type(ref.value).dtype) {
        read_in_step_.push_back(ref.value);
      }
      placed.push_back(load({.value = ref.value,
                             .byte_offset = ref.type.offset * ref.type.item_bytes(),
                             .type = instruction.type,
                             .strides = nest.strides(ref.type, code.output.type)}));
      continue;
    }
    if (instruction.opcode == codegen::Opcode::scalar) {
      scalars_.push_back(code.scalars[instruction.a]);
      instruction.a = static_cast<int>(scalars_.size()) - 1;
    } else {
      for (int* operand : {&instruction.a, &instruction.b, &instruction.c}) {
        if (*operand >= 0) *operand = placed[*operand];
      }
    }
    placed.push_back(static_cast<int>(loop_.body.size()));
    loop_.body.push_back(instruction);
  }
  return placed[code.result];
}

bool KernelStep::beats_aten() const {
  return nodes_.size() > 1 || std::ranges::none_of(loop_.inputs, [](const codegen::Operand& input) {
           return input.access == codegen::Access::strided;
         });
}

at::Tensor KernelStep::make_output(Machine& machine, size_t index) const {
  const graph::TensorType& type = graph_.type(writes[index]);
  for (const graph::ValueId value : read_in_step_) {
    const graph::TensorType& old = graph_.type(value);
    if (old.dtype == type.dtype && old.extent_bytes() == type.extent_bytes() &&
        machine.get(value).defined() && machine.can_reuse(value)) {
      return graph::read_as(machine.take(value), type);
    }
  }
  return machine.context().pool->allocate(type);
}

void KernelStep::run(Machine& machine) const {
  c10::SmallVector<void*, 16> data;
  for (const Input& input : inputs_) {
    const auto* first = static_cast<const char*>(machine.get(input.value).const_data_ptr());
    data.push_back(const_cast<char*>(first + input.byte_offset));
  }
  for (size_t i = 0; i < writes.size(); ++i) {
    at::Tensor output = make_output(machine, i);
    data.push_back(output.mutable_data_ptr());
    machine.set(writes[i], std::move(output));
  }
  at::parallel_for(
      0, c10::multiply_integers(sizes_), kKernelGrain, [&](int64_t begin, int64_t end) {
        function_(data.data(), sizes_.data(), strides_.data(), scalars_.data(), begin, end);
      });
}

std::string KernelStep::text(const graph::Printer& print) const {
  std::string text = concat(print.values(writes), " = kernel [", join(sizes_), "] {");
  for (const graph::NodeId id : nodes_) text += "\n    " + print.node(graph_.nodes[id]);
  return text + "\n  }";
}

}  // namespace headrace::compile
