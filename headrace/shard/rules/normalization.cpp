// Softmax and the norms.
#include <algorithm>

#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// Rows that span ranks need their maxima and their sums, and no gathering.
Stack softmax_across(const Invocation& call) {
  const at::Tensor& self = call.tensor("self");
  const int64_t dim = call["dim"].toInt();
  const at::Tensor values = widened(self);
  const at::Tensor shifted = values.sub(values.amax(dim, /*keepdim=*/true));
  const at::Tensor powers = shifted.exp();
  const at::Tensor total = powers.sum(dim, /*keepdim=*/true);
  const bool is_log = call.op.schema().name() == "aten::_log_softmax";
  const at::Tensor result = is_log ? shifted.sub(total.log()) : powers.div(total);
  return {
      result.to(call["half_to_float"].toBool() ? c10::kFloat : self.scalar_type()).contiguous()};
}

Stack softmax_backward_across(const Invocation& call) {
  const int64_t dim = call["dim"].toInt();
  const at::Tensor gradient = widened(call.tensor("grad_output"));
  const at::Tensor output = widened(call.tensor("output"));
  const at::Tensor result = call.op.schema().name() == "aten::_log_softmax_backward_data"
                                ? gradient.sub(output.exp().mul(gradient.sum(dim, true)))
                                : output.mul(gradient.sub(output.mul(gradient).sum(dim, true)));
  return {result.to(call["input_dtype"].toScalarType()).contiguous()};
}

Planner softmax_with(Stack (*across)(const Invocation&)) {
  return [across](const ShardedCall& call) {
    const size_t last = call.slots().size() - 1;
    const Sizes dims = call.dim_list("dim", call.dims(last));
    if (call.is_divided(last, dims) && keeps_sums(call, last) &&
        layout::product_of(call.sizes(last)) > 0) {
      return composed(across);
    }
    Recipe recipe;
    recipe.operands.assign(call.slots().size(), call.labels(last));
    recipe.results = {call.labels(last)};
    for (const int64_t dim : dims) recipe.whole += recipe.results[0][dim];
    return call.plan(recipe);
  };
}

bool is_backward(const ShardedCall& call) { return call.name().ends_with("backward"); }

Plan plan_layer_norm(const ShardedCall& call) {
  const Labels all = call.labels();
  const size_t count = call["normalized_shape"].toListRef().size();
  if (count > all.size()) return call.gathering();
  const Labels features = all.substr(all.size() - count);
  const Labels rows = all.substr(0, all.size() - count) + Labels(count, kWhole);
  Recipe recipe =
      by_names(call, {{"grad_out", all}, {"input", all}, {"mean", rows}, {"rstd", rows}});
  recipe.whole = features;
  recipe.results =
      is_backward(call) ? std::vector{all, features, features} : std::vector{all, rows, rows};
  return call.plan(recipe);
}

// `C` is the channels, in groups `g`.
Plan plan_group_norm(const ShardedCall& call) {
  const int64_t groups = call["group"].toInt();
  if (call.dims() < 2 || groups <= 0 || call.sizes()[1] < groups) return call.gathering();
  const Labels all = "nC" + Labels(call.dims() - 2, kWhole);
  Recipe recipe = by_names(call, {{"grad_out", all},
                                  {"input", all},
                                  {"mean", "ng"},
                                  {"rstd", "ng"},
                                  {"weight", "C"},
                                  {"bias", "C"}});
  recipe.multiples = {{.label = 'C', .base = 'g', .inner = call.sizes()[1] / groups}};
  recipe.size_arguments = {{"N", "n"}, {"C", "C"}, {"group", "g"}};
  recipe.results =
      is_backward(call) ? std::vector<Labels>{all, "C", "C"} : std::vector<Labels>{all, "ng", "ng"};
  recipe.orders = {call.spec(call.operand("input")).order};
  return call.plan(recipe);
}

// A batch, and how its channels' values broadcast over it.
struct Channels {
  explicit Channels(const at::Tensor& input)
      : others(layout::row_major(input.dim())),
        shape(input.dim(), 1),
        count(static_cast<double>(input.numel()) / static_cast<double>(input.size(1))) {
    others.erase(others.begin() + 1);
    shape[1] = input.size(1);
  }

  [[nodiscard]] at::Tensor spread(const at::Tensor& values) const {
    return widened(values).reshape(shape);
  }

  Sizes others;
  Sizes shape;
  double count;
};

// The statistics are those of the whole batch, on all ranks.
Stack batch_norm_across(const Invocation& call) {
  const at::Tensor& input = call.tensor("input");
  const Channels channels(input);
  const at::Tensor values = widened(input);
  const at::Tensor mean = values.mean(channels.others);
  const at::Tensor centred = values.sub(channels.spread(mean));
  const at::Tensor variance = centred.square().mean(channels.others);
  const at::Tensor scale = variance.add(call["eps"].toDouble()).rsqrt();
  at::Tensor output = centred.mul(channels.spread(scale));
  if (const at::Tensor weight = call.optional_tensor("weight"); weight.defined()) {
    output = output.mul(channels.spread(weight));
  }
  if (const at::Tensor bias = call.optional_tensor("bias"); bias.defined()) {
    output = output.add(channels.spread(bias));
  }
  const double momentum = call["momentum"].toDouble();
  const auto update = [&](std::string_view name, const at::Tensor& value, double factor) {
    const at::Tensor running = call.optional_tensor(name);
    if (running.defined()) running.copy_(running.mul(1 - momentum).add(value, momentum * factor));
  };
  update("running_mean", mean, 1);
  update("running_var", variance, channels.count / (channels.count - 1));
  return {output.to(input.scalar_type()), mean, scale};
}

Stack batch_norm_backward_across(const Invocation& call) {
  const at::Tensor& input = call.tensor("input");
  const at::Tensor weight = call.optional_tensor("weight");
  const Channels channels(input);
  const at::Tensor gradient = widened(call.tensor("grad_out"));
  const at::Tensor scale = channels.spread(call.tensor("save_invstd"));
  const at::Tensor normal =
      widened(input).sub(channels.spread(call.tensor("save_mean"))).mul(scale);
  const at::Tensor of_bias = gradient.sum(channels.others);
  const at::Tensor of_weight = gradient.mul(normal).sum(channels.others);
  const at::Tensor of_input =
      gradient.sub(channels.spread(of_bias).div(channels.count))
          .sub(normal.mul(channels.spread(of_weight).div(channels.count)))
          .mul(weight.defined() ? scale.mul(channels.spread(weight)) : scale);
  const c10::ScalarType dtype = (weight.defined() ? weight : input).scalar_type();
  Stack results{of_input.to(input.scalar_type()), of_weight.to(dtype), of_bias.to(dtype)};
  for (size_t i = 0; i < results.size(); ++i) {
    if (!call["output_mask"].toListRef()[i].toBool()) results[i] = at::Tensor();
  }
  return results;
}

// Statistics keep the channels apart, and an instance norm has the rows among those.
Plan by_channels(const ShardedCall& call) {
  Labels input(call.dims(), kWhole);
  input[1] = 'c';
  Recipe recipe;
  for (const Slot& slot : call.slots()) {
    const at::Tensor& tensor = slot.tensor;
    const bool is_channels = tensor.defined() && tensor.dim() == 1 && tensor.numel() > 0;
    recipe.operands.push_back(is_channels ? "c" : Labels());
    if (tensor.defined() && tensor.dim() > 1) recipe.operands.back() = input;
  }
  recipe.results = {"c", "c"};
  if (call.name() != "batch_norm_update_stats")
    recipe.results.insert(recipe.results.begin(), input);
  return call.plan(recipe);
}

Plan plan_batch_norm(const ShardedCall& call) {
  if (call.dims() < 2 || call.is_replicated() || layout::product_of(call.sizes()) == 0) {
    return call.gathering();
  }
  if (call[is_backward(call) ? "train" : "training"].toBool()) {
    if (call.name().starts_with("cudnn")) return call.gathering();
    if (!call.is_across_ranks()) return by_channels(call);
    return composed(is_backward(call) ? batch_norm_backward_across : batch_norm_across);
  }
  const Labels all = with_whole(call.labels(), {1});
  Recipe recipe = by_names(call, {{"grad_out", all}, {"input", all}});
  recipe.results = is_backward(call) ? std::vector<Labels>{all, "_", "_"} : std::vector{all};
  recipe.orders = {call.spec(call.operand("input")).order};
  return call.plan(recipe);
}

}  // namespace

void add_normalization(Table& table) {
  table.add({"_softmax", "_log_softmax"}, softmax_with(softmax_across));
  table.add({"_softmax_backward_data", "_log_softmax_backward_data"},
            softmax_with(softmax_backward_across));
  table.add({"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm_backward"},
            plan_layer_norm);
  table.add({"native_group_norm", "native_group_norm_backward"}, plan_group_norm);
  table.add({"native_batch_norm", "_native_batch_norm_legit", "native_batch_norm_backward",
             "cudnn_batch_norm"},
            plan_batch_norm);
  table.add({"batch_norm_update_stats"}, [](const ShardedCall& call) {
    return call.is_across_ranks() ? call.gathering() : by_channels(call);
  });
}

}  // namespace headrace::shard
