#include "headrace/graph/statistics.h"

#include <ATen/ops/batch_norm_update_stats.h>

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

}  // namespace headrace::graph
