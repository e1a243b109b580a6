#include "headrace/compile/step.h"

#include <algorithm>
#include <utility>

#include "headrace/compile/arena_allocator.h"
#include "headrace/graph/passes.h"

namespace headrace::compile {

graph::TensorType accumulator_type(const graph::TensorType& tensor) {
  const bool is_half = graph::is_half_precision(tensor.dtype);
  auto type = graph::TensorType::contiguous(tensor.sizes, is_half ? c10::kFloat : tensor.dtype,
                                            tensor.device);
  if (tensor.is_dense()) type.strides = tensor.strides;
  return type;
}

bool Step::reads_last(graph::ValueId value) const {
  return std::ranges::count(frees, value) == 1 && std::ranges::count(reads, value) == 1;
}

void Machine::run(const Step& step) {
  running_ = &step;
  for (const GatheredWeight& weight : step.gathered)
    set(weight.value, context_.replicas->gather(weight));
  {
    const ArenaGuard guard(context_.arena);
    step.run(*this);
  }
  for (const GatheredWeight& weight : step.gathered) take(weight.value);
  for (const graph::ValueId value : step.frees) frame_[slots_[value]].reset();
}

Accumulator& Machine::accumulator(size_t source) {
  const ArenaGuard outlives_step(nullptr);
  Accumulator* const own = context_.accumulators[source];
  return own != nullptr ? *own : context_.replicas->accumulator(source);
}

void Machine::note_term(size_t source) {
  if (held_terms_ != nullptr) {
    held_terms_->push_back(source);
  } else if (context_.replicas != nullptr) {
    const ArenaGuard outlives_step(nullptr);
    context_.replicas->note_term(source);
  }
}

void Machine::set(graph::ValueId value, at::Tensor tensor) {
  frame_[slots_[value]] = std::move(tensor);
}

at::Tensor Machine::take(graph::ValueId value) { return std::move(frame_[slots_[value]]); }

// Memory that cannot be resized is borrowed, as from `from_blob` or a mapped file.
bool Machine::can_reuse(graph::ValueId value) {
  return running_->reads_last(value) && dispatch::is_sole_owner(get(value)) &&
         get(value).storage().resizable();
}

int64_t Machine::offset_of(graph::ValueId value) const {
  return offset_of_buffer(buffer_of_[value]);
}

at::Tensor Machine::allocate(graph::ValueId value, const graph::TensorType& type) {
  return context_.arena->allocate(type, offset_of(value));
}

at::Tensor Machine::writable(graph::ValueId value, graph::ValueId old,
                             const graph::TensorType& type) {
  return old != graph::kBlank && can_reuse(old) ? take(old)
                                                : Environment::writable(value, old, type);
}

}  // namespace headrace::compile
