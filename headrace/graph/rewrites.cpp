#include "headrace/graph/rewrites.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/batch_norm_update_stats.h>

#include <string_view>
#include <unordered_map>
#include <utility>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/recorder.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {

Moments moments_of(const at::Tensor& input) {
  const at::Tensor exact = input.to(c10::promoteTypes(input.scalar_type(), c10::kFloat));
  const auto [mean, variance] = at::batch_norm_update_stats(exact, {}, {}, 0);
  return {.mean = mean,
          .variance = variance,
          .count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1))};
}

Moments pooled(std::span<const Moments> parts) {
  const at::Tensor& like = parts.front().mean;
  Moments all{.mean = like.new_zeros(like.sizes(), c10::kDouble),
              .variance = like.new_zeros(like.sizes(), c10::kDouble)};
  for (const Moments& part : parts) all.count += part.count;
  for (const Moments& part : parts) all.mean.add_(part.mean, part.count / all.count);
  for (const Moments& part : parts) {
    all.variance.add_(part.variance.add(all.mean.sub(part.mean).square()), part.count / all.count);
  }
  return all;
}

void RunningStatistics::update(const Moments& moments) const {
  if (mean.defined()) mean.mul_(1 - momentum).add_(moments.mean, momentum);
  if (!variance.defined()) return;
  variance.mul_(1 - momentum)
      .add_(moments.variance, momentum * moments.count / (moments.count - 1));
}

std::optional<RunningStatistics> running_statistics(const Operator& op, const Stack& arguments) {
  if (!is_one_of(op, {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
                      "batch_norm_update_stats"})) {
    return std::nullopt;
  }
  const auto find = [&](std::string_view name) { return op.schema().argumentIndexWithName(name); };
  const auto tensor = [&](std::string_view name) {
    return arguments[*find(name)].toOptional<at::Tensor>().value_or(at::Tensor());
  };
  const int momentum = *find(find("momentum") ? "momentum" : "exponential_average_factor");
  RunningStatistics running{.mean = tensor("running_mean"),
                            .variance = tensor("running_var"),
                            .momentum = arguments[momentum].toDouble()};
  const bool is_training = !find("training") || arguments[*find("training")].toBool();
  if (!is_training || !(running.mean.defined() || running.variance.defined())) return std::nullopt;
  return running;
}

void drop_running_statistics(const Operator& op, Stack& arguments) {
  for (const std::string_view name : {"running_mean", "running_var"}) {
    arguments[op.schema().argumentIndexWithName(name).value()] = {};
  }
}

namespace {

// BatchNorm's schema hides its writes. Recorded apart, the running statistics feed no gradient.
bool update_statistics_apart(const Operator& op, Stack& stack, Recorder& recorder) {
  const std::optional<RunningStatistics> running = running_statistics(op, stack);
  if (!running) return false;
  drop_running_statistics(op, stack);
  const Moments moments = moments_of(stack[0].toTensor());
  running->update(moments);
  Memory& memory = recorder.memory();
  const auto source_of = [&](const at::Tensor& tensor) {
    return tensor.defined() ? memory.region_of(tensor).source : std::nullopt;
  };
  if (source_of(running->mean) && source_of(running->variance)) {
    recorder.add_statistics({
        .running_mean = *source_of(running->mean),
        .running_variance = *source_of(running->variance),
        .mean = memory.read(moments.mean).value,
        .variance = memory.read(moments.variance).value,
        .count = moments.count,
    });
  }
  return false;
}

bool drop_unused_statistics(const Operator& op, Stack& stack, Recorder& /*recorder*/) {
  const std::optional<int> train = op.schema().argumentIndexWithName("train");
  if (!train || stack[*train].toBool()) drop_running_statistics(op, stack);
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

// Its arguments: log-probabilities, target, class weights, reduction, ignored target. A sum in half
// precision would be rounded, and might overflow.
bool count_targets_apart(const Operator& op, Stack& stack) {
  if (op.schema().is_mutable() || stack[3].toInt() != at::Reduction::Mean) return false;
  const at::Tensor target = stack[1].toTensor();
  const at::Tensor weights = stack[2].toOptional<at::Tensor>().value_or(at::Tensor());
  const at::Tensor is_counted = target.ne(stack[4].toInt());
  const c10::ScalarType dtype = stack[0].toTensor().scalar_type();
  const c10::ScalarType wide = at::toOpMathType(dtype);
  stack[3] = int64_t{dtype == wide ? at::Reduction::Sum : at::Reduction::None};
  op.callBoxed(stack);
  const at::Tensor sum = dtype == wide ? stack[0].toTensor() : stack[0].toTensor().sum(wide);
  at::Tensor counts = is_counted;
  if (weights.defined()) {
    const at::Tensor classes = target.mul(is_counted).flatten().to(c10::kLong);
    counts = weights.index_select(0, classes).mul(is_counted.flatten());
  }
  const at::Tensor count = counts.sum(wide);
  stack = {sum.div(count).to(dtype), count.to(dtype)};
  return true;
}

// ATen's own reads the least and the largest class as numbers, only to check them.
bool compare_with_classes(Stack& stack) {
  const at::Tensor indices = stack[0].toTensor();
  const int64_t classes = stack[1].toInt();
  if (classes < 1 || indices.scalar_type() != c10::kLong || indices.numel() == 0) return false;
  at::_assert_async(indices.ge(0).logical_and(indices.lt(classes)).all(),
                    "one_hot: a class is negative, or not less than num_classes.");
  stack = {indices.unsqueeze(-1).eq(at::arange(classes, indices.options())).to(c10::kLong)};
  return true;
}

// ATen's gradient for these reads the result as a number. That of amax and amin is the same.
bool reduce_all_dims(const Operator& op, Stack& stack) {
  if (stack.size() != 1 || !op.schema().overload_name().empty()) return false;
  const at::Tensor self = stack[0].toTensor();
  if (!self.requires_grad() || self.numel() == 0) return false;
  stack = {is_one_of(op, {"max"}) ? self.amax() : self.amin()};
  return true;
}

// ATen's own reads the memory of the lengths, its third and fourth arguments, if they are tensors.
bool reveal_lengths(Stack& stack) {
  for (const size_t index : {2, 3}) {
    if (stack[index].isTensor()) stack[index] = reveal(stack[index].toTensor(), "ctc_loss");
  }
  return false;
}

}  // namespace

bool decompose(const Operator& op, Stack& stack, const Tracing& tracing) {
  if (is_one_of(op, {"one_hot"})) return compare_with_classes(stack);
  if (is_one_of(op, {"max", "min"})) return reduce_all_dims(op, stack);
  if (is_one_of(op, {"ctc_loss"})) return reveal_lengths(stack);
  return tracing.counts_targets && is_one_of(op, {"nll_loss_forward", "nll_loss2d_forward"}) &&
         count_targets_apart(op, stack);
}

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
