#include "headrace/compile/step.h"

#include <algorithm>
#include <utility>

#include "headrace/graph/passes.h"

namespace headrace::compile {

graph::TensorType accumulator_type(const graph::TensorType& tensor) {
  const bool is_half = graph::is_half_precision(tensor.dtype);
  auto type = graph::TensorType::contiguous(tensor.sizes, is_half ? c10::kFloat : tensor.dtype,
                                            tensor.device);
  if (tensor.is_dense()) type.strides = tensor.strides;
  return type;
}

void Machine::run(const Step& step) {
  running_ = &step;
  step.run(*this);
  for (const graph::ValueId value : step.frees) frame_[slots_[value]].reset();
}

void Machine::set(graph::ValueId value, at::Tensor tensor) {
  frame_[slots_[value]] = std::move(tensor);
}

at::Tensor Machine::take(graph::ValueId value) { return std::move(frame_[slots_[value]]); }

// Memory that cannot be resized is borrowed, as from `from_blob` or a mapped file.
bool Machine::can_reuse(graph::ValueId value) {
  return std::ranges::count(running_->frees, value) == 1 &&
         std::ranges::count(running_->reads, value) == 1 && dispatch::is_sole_owner(get(value)) &&
         get(value).storage().resizable();
}

at::Tensor Machine::writable(graph::ValueId old, const graph::TensorType& type) {
  if (old == graph::kBlank) return context_.pool->allocate(type);
  return can_reuse(old) ? take(old) : Environment::writable(old, type);
}

}  // namespace headrace::compile
