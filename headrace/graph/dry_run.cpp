#include "headrace/graph/dry_run.h"

#include <algorithm>
#include <span>
#include <utility>

namespace headrace::graph {
namespace {

const DryRun*& innermost_dry_run() {
  thread_local const DryRun* dry_run = nullptr;
  return dry_run;
}

bool is_on_meta(const NamedTensor& entry) { return entry.tensor.is_meta(); }

}  // namespace

DryRun::DryRun(bool is_for_gpu)
    : is_for_gpu_(is_for_gpu), outer_(std::exchange(innermost_dry_run(), this)) {}

DryRun::~DryRun() { innermost_dry_run() = outer_; }

bool DryRun::is_active() { return innermost_dry_run() != nullptr; }

bool DryRun::is_for_gpu() { return is_active() && innermost_dry_run()->is_for_gpu_; }

at::Tensor with_values(const at::Tensor& tensor) {
  constexpr int64_t kMostSetNumbers = 16'000'000;
  if (!tensor.is_meta() || !dispatch::is_plain(tensor)) return tensor;
  const dispatch::Bypass bypass;
  at::Tensor made =
      dispatch::allocate(TensorType::contiguous(tensor.sizes(), tensor.scalar_type(), c10::kCPU));
  if (!made.is_floating_point() || made.numel() <= kMostSetNumbers) made.fill_(1);
  return made.set_requires_grad(tensor.requires_grad());
}

std::deque<Swap> give_buffers_values(const Subject& subject) {
  std::deque<Swap> swaps;
  for (const NamedTensor& buffer : std::span(subject.state).subspan(subject.parameters)) {
    if (is_on_meta(buffer) && dispatch::is_plain(buffer.tensor))
      swaps.emplace_back(buffer.tensor, with_values(buffer.tensor));
  }
  return swaps;
}

bool has_weights(const Subject& subject) {
  return std::ranges::none_of(std::span(subject.state).first(subject.parameters), is_on_meta);
}

c10::Device device_of_weights(const Subject& subject) {
  const auto parameters = std::span(subject.state).first(subject.parameters);
  const auto found = std::ranges::find_if_not(parameters, is_on_meta);
  return found != parameters.end() ? found->tensor.device() : c10::kCPU;
}

}  // namespace headrace::graph
