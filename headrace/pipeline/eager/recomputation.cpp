#include "headrace/pipeline/eager/recomputation.h"

#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/interceptor.h"
#include "headrace/pipeline/eager/parcel.h"

namespace headrace::pipeline {
namespace {

thread_local Run running = Run::plain;

// Undefined for a tensor whose gradient does not matter.
at::Tensor sample_of(const at::Tensor& tensor) {
  constexpr int64_t kElements = 251;
  if (!tensor.requires_grad() || !dispatch::is_plain(tensor)) return {};
  const dispatch::Bypass bypass;
  const int64_t step = (tensor.numel() / kElements / 2 * 2) + 1;  // odd, to meet every column
  return tensor.reshape(-1).slice(0, 0, std::nullopt, step).clone();
}

// Some kernels sum in an order that varies.
bool agree(const at::Tensor& first, const at::Tensor& second) {
  if (!first.defined() || !second.defined()) return first.defined() == second.defined();
  if (first.sizes() != second.sizes()) return false;
  const dispatch::Bypass bypass;
  double tolerance = c10::isReducedFloatingType(first.scalar_type()) ? 3e-2 : 1e-4;
  if (c10::toRealValueType(first.scalar_type()) == c10::kDouble) tolerance = 1e-10;
  const auto norm = [](const at::Tensor& tensor) { return at::linalg_vector_norm(tensor); };
  return !norm(first.sub(second)).gt(norm(first).mul(tolerance)).item<bool>();
}

}  // namespace

Run current_run() { return running; }

RunGuard::RunGuard(Run run) : outer_(std::exchange(running, run)) {}

RunGuard::~RunGuard() { running = outer_; }

Recomputation::Recomputation(const Messages& inputs, std::span<const detail::Layer> layers)
    : buffers_(layers) {
  std::ranges::transform(inputs, std::back_inserter(inputs_), duplicate);
}

void Recomputation::note_outputs(const detail::Tensors& outputs) {
  buffers_ = buffers_.changed();
  std::ranges::transform(outputs, std::back_inserter(samples_), sample_of);
}

BufferSnapshot Recomputation::rewind_buffers() const {
  BufferSnapshot latest = buffers_.retaken();
  buffers_.restore();
  return latest;
}

Messages Recomputation::take_inputs(bool again) {
  Messages inputs = std::exchange(inputs_, {});
  if (again) std::ranges::transform(inputs, std::back_inserter(inputs_), duplicate);
  return inputs;
}

void Recomputation::check_outputs(const detail::Tensors& outputs, int stage) const {
  if (std::ranges::equal(samples_, outputs, agree, {}, sample_of)) return;
  fail("Pipeline: stage ", stage, " gave another result when it was recomputed, so its gradients ",
       "would be wrong. Its layers read something that changes, such as a counter or Python's ",
       "random numbers. Draw with PyTorch, or use checkpoint=\"never\".");
}

}  // namespace headrace::pipeline
