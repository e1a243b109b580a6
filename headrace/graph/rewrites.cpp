#include "headrace/graph/rewrites.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/batch_norm_update_stats.h>

#include <string_view>
#include <unordered_map>
#include <utility>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/recorder.h"

namespace headrace::graph {
namespace {

c10::IValue& named(const Operator& op, Stack& stack, std::string_view name) {
  return stack[op.schema().argumentIndexWithName(name).value()];
}

// Removes an optional tensor from the arguments, and returns it if there was one.
Tensors take(const Operator& op, Stack& stack, std::string_view name) {
  return operands_of({std::exchange(named(op, stack, name), {})});
}

// BatchNorm's schema hides its writes. Recorded apart, the running statistics feed no gradient.
bool update_statistics_apart(const Operator& op, Stack& stack, Recorder& recorder) {
  if (op.schema().argumentIndexWithName("training") && !named(op, stack, "training").toBool()) {
    return false;
  }
  const Tensors means = take(op, stack, "running_mean");
  const Tensors variances = take(op, stack, "running_var");
  if (means.empty() && variances.empty()) return false;
  const bool is_aten = op.schema().argumentIndexWithName("momentum").has_value();
  const double momentum =
      named(op, stack, is_aten ? "momentum" : "exponential_average_factor").toDouble();
  const at::Tensor& input = stack[0].toTensor();
  const at::Tensor exact = input.to(c10::promoteTypes(input.scalar_type(), c10::kFloat));
  const auto [mean, variance] = at::batch_norm_update_stats(exact, {}, {}, 0);
  const double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  for (const at::Tensor& running : means) running.mul_(1 - momentum).add_(mean, momentum);
  for (const at::Tensor& running : variances) {
    running.mul_(1 - momentum).add_(variance, momentum * count / (count - 1));
  }
  Memory& memory = recorder.memory();
  const auto source_of = [&](const Tensors& running) {
    return running.empty() ? std::nullopt : memory.region_of(running[0]).source;
  };
  if (source_of(means) && source_of(variances)) {
    recorder.add_statistics({
        .running_mean = *source_of(means),
        .running_variance = *source_of(variances),
        .mean = memory.read(mean).value,
        .variance = memory.read(variance).value,
        .count = count,
    });
  }
  return false;
}

bool drop_unused_statistics(const Operator& op, Stack& stack, Recorder& /*recorder*/) {
  if (!op.schema().argumentIndexWithName("train") || named(op, stack, "train").toBool()) {
    take(op, stack, "running_mean");
    take(op, stack, "running_var");
  }
  return false;
}

// Guards on the answer, not on both tensors.
bool compare_as_tensors(const Operator& /*op*/, Stack& stack, Recorder& /*recorder*/) {
  const at::Tensor left = stack[0].toTensor();
  const at::Tensor right = stack[1].toTensor();
  stack = {left.sizes() == right.sizes() && left.eq(right).all().item<bool>()};
  return true;
}

// torch.distributions and torch._check_tensor_all branch on this only to raise an error.
bool assert_when_run(const Operator& /*op*/, Stack& stack, Recorder& /*recorder*/) {
  const at::Tensor condition = stack[0].toTensor();
  at::_assert_async(condition.all(),
                    "A check of the model's failed, such as that of a distribution's arguments.");
  stack = {condition.new_ones({})};
  return true;
}

// A phantom has no memory to grow.
bool resize_phantom(const Operator& op, Stack& stack, Recorder& recorder) {
  const at::Tensor self = stack[0].toTensor();
  const std::vector<int64_t> sizes =
      stack[1].isTensor() ? stack[1].toTensor().sizes().vec() : stack[1].toIntVector();
  if (!dispatch::is_phantom(self) || c10::multiply_integers(sizes) <= self.numel()) return false;
  if (self.numel() != 0) {
    fail<CaptureError>("it grows a tensor with ", op.schema().name(), ". Use torch.cat or pad.");
  }
  const at::Tensor grown = self.new_empty(sizes).contiguous(
      stack[2].toOptional<c10::MemoryFormat>().value_or(c10::MemoryFormat::Contiguous));
  recorder.memory().move(self, recorder.memory().read(grown).value);
  stack = {self};
  return true;
}

}  // namespace

bool rewrite(const Operator& op, Stack& stack, Recorder& recorder) {
  using Rewrite = bool (*)(const Operator&, Stack&, Recorder&);
  static const std::unordered_map<std::string_view, Rewrite> rewrites{
      {"aten::native_batch_norm", update_statistics_apart},
      {"aten::cudnn_batch_norm", update_statistics_apart},
      {"aten::miopen_batch_norm", update_statistics_apart},
      {"aten::batch_norm_update_stats", update_statistics_apart},
      {"aten::native_batch_norm_backward", drop_unused_statistics},
      {"aten::cudnn_batch_norm_backward", drop_unused_statistics},
      {"aten::miopen_batch_norm_backward", drop_unused_statistics},
      {"aten::equal", compare_as_tensors},
      {"aten::_is_all_true", assert_when_run},
      {"aten::resize_", resize_phantom},
      {"aten::resize_as_", resize_phantom},
  };
  const auto found = rewrites.find(op.schema().name());
  return found != rewrites.end() && found->second(op, stack, recorder);
}

}  // namespace headrace::graph
