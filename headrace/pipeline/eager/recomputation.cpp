#include "headrace/pipeline/eager/recomputation.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/signature.h"
#include "headrace/graph/traits.h"
#include "headrace/pipeline/eager/dry_run.h"
#include "headrace/pipeline/eager/message.h"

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

at::Tensor checksum_of(const at::Tensor& tensor) {
  if (!dispatch::is_plain(tensor)) return {};
  const dispatch::Bypass bypass;
  const at::Tensor bytes = dispatch::bytes_of(tensor.contiguous());
  const c10::ScalarType word = tensor.element_size() % 4 == 0 ? c10::kInt : c10::kByte;
  return bytes.view(word).sum(word == c10::kInt ? c10::kInt : c10::kLong);
}

bool is_equal(const at::Tensor& first, const at::Tensor& second) {
  const dispatch::Bypass bypass;
  return first.defined() == second.defined() && (!first.defined() || first.equal(second));
}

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

void RunDigest::add_call(const graph::Operator& op, const graph::Stack& arguments) {
  graph::Signature call;
  call.add(op);
  for (size_t i = 0; i < arguments.size(); ++i) {
    call.add(arguments[i], /*with_numbers=*/true);
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite() && arguments[i].isTensor())
      call.add(dispatch::version_of(arguments[i].toTensor()));
  }
  const bool is_data = graph::is_one_of(op, {"lift_fresh"});
  const graph::Tensors operands = graph::operands_of(arguments);
  for (const at::Tensor& operand : operands) {
    if ((!is_data && operand.numel() != 1) || operand.requires_grad() || !operand.is_cpu() ||
        dispatch::is_phantom(operand) || operand._is_zerotensor())
      continue;
    call.add_text({static_cast<const char*>(operand.const_data_ptr()),
                   static_cast<size_t>(graph::TensorType::of(operand).extent_bytes())});
  }
  value_ = dispatch::mix_seed(value_, std::hash<std::string>()(std::move(call).take()));
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(operands, &at::Tensor::requires_grad))
    return;
  differentiated_ = dispatch::mix_seed(differentiated_, std::hash<graph::Operator>()(op));
  their_numbers_ = dispatch::mix_seed(their_numbers_, digest_numbers(op, arguments));
}

Recomputation::Recomputation(const runtime::Messages& inputs, std::span<const detail::Layer> layers)
    : buffers_(layers) {
  std::ranges::transform(inputs, std::back_inserter(inputs_), duplicate);
}

void Recomputation::note_outputs(const detail::Tensors& outputs, RunDigest digest) {
  digest_ = digest;
  std::ranges::transform(outputs, std::back_inserter(checksums_), checksum_of);
  buffers_ = buffers_.changed();
  std::ranges::transform(outputs, std::back_inserter(samples_), sample_of);
}

BufferSnapshot Recomputation::rewind_buffers() const {
  BufferSnapshot latest = buffers_.retaken();
  buffers_.restore();
  return latest;
}

runtime::Messages Recomputation::take_inputs(bool again) {
  runtime::Messages inputs = std::exchange(inputs_, {});
  if (again) std::ranges::transform(inputs, std::back_inserter(inputs_), duplicate);
  return inputs;
}

void Recomputation::check_outputs(const detail::Tensors& outputs, RunDigest digest,
                                  int stage) const {
  // The first run may have filled a cache, so other calls alone prove nothing.
  if (!digest.changes_gradients(digest_) &&
      std::ranges::equal(samples_, outputs, agree, {}, sample_of) &&
      (digest == digest_ || std::ranges::equal(checksums_, outputs, is_equal, {}, checksum_of)))
    return;
  fail("Pipeline: stage ", stage, " gave another result when it was recomputed, so its gradients ",
       "would be wrong. Its layers read something that changes, such as a counter or Python's ",
       "random numbers. Draw with PyTorch, or use checkpoint=\"never\".");
}

}  // namespace headrace::pipeline
