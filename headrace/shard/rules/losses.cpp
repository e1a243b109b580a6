// Losses. A cut batch or vocabulary leaves a pending sum.
#include <ATen/core/Reduction.h>

#include <limits>

#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// Targets of other ranks' classes are ignored. One that is no class at all stays out of range.
void localize_targets(const LocalCall& call, int64_t classes) {
  constexpr int64_t kIgnored = std::numeric_limits<int64_t>::min();
  const layout::Range own = call.ranges.at('c');
  if (own.start == 0 && own.length == classes) return;
  const at::Tensor target = call.tensor("target").to(c10::kLong);
  const at::Tensor is_own = target.ge(own.start).logical_and(target.lt(own.end()));
  const at::Tensor is_class = target.ge(0).logical_and(target.lt(classes));
  const at::Tensor is_ignored = is_class.logical_and(is_own.logical_not())
                                    .logical_or(target.eq(call["ignore_index"].toInt()));
  call["target"] = target.sub(own.start)
                       .where(is_own.logical_and(is_class), target)
                       .masked_fill(is_ignored, kIgnored);
  call["ignore_index"] = kIgnored;
}

// The sum and the count of the targets are each added up first.
Stack mean_likelihood(const Invocation& call) {
  Stack stack = call.stack;
  const Invocation summed{call.grid, call.op, stack};
  const at::Tensor weight = call.optional_tensor("weight");
  summed["reduction"] = int64_t{at::Reduction::Sum};
  summed["self"] = widened(call.tensor("self"));
  if (weight.defined()) summed["weight"] = widened(weight);
  call.op.callBoxed(stack);
  const c10::ScalarType dtype = call.tensor("self").scalar_type();
  const at::Tensor& count = stack[1].toTensor();
  return {stack[0].toTensor().div(count).to(dtype), count.to(dtype)};
}

Plan plan_likelihood(const ShardedCall& call) {
  const size_t self = call.operand("self");
  if (call.dims(self) == 0 || call.is_replicated()) return call.gathering();
  const bool is_backward = call.name().ends_with("backward");
  const int64_t reduction = call["reduction"].toInt();
  if (!is_backward && reduction == at::Reduction::Mean) return composed(mean_likelihood);
  const size_t class_dim = call.dims(self) == 1 ? 0 : 1;
  Labels scores = call.labels(self);
  scores[class_dim] = 'c';
  const Labels targets = Labels(scores).erase(class_dim, 1);
  const Labels losses = reduction == at::Reduction::None ? targets : Labels();
  Recipe recipe;
  recipe.operands = {scores, targets, "c"};
  recipe.results = {losses, ""};
  if (is_backward) {
    recipe.operands.insert(recipe.operands.begin(), losses);
    recipe.results = {scores};
    if (reduction != at::Reduction::Mean) recipe.unread = {call.operand("total_weight")};
  }
  recipe.unbroken = "c";
  recipe.kernel = [classes = call.sizes(self)[class_dim]](const LocalCall& call) {
    localize_targets(call, classes);
    call.run();
  };
  return call.plan(recipe);
}

Plan plan_elementwise_loss(const ShardedCall& call) {
  Recipe recipe = call.broadcasting(1);
  if (!recipe.fits) return call.gathering();
  recipe.accepts_anything = false;
  const Labels all = recipe.results[0];
  const int64_t reduction = call["reduction"].toInt();
  if (reduction != at::Reduction::None && !call.name().ends_with("backward")) recipe.results = {""};
  if (reduction == at::Reduction::Mean) {
    Sizes sizes(all.size(), 1);
    for (size_t i = 0; i < recipe.operands.size(); ++i) {
      for (size_t dim = 0; dim < recipe.operands[i].size(); ++dim) {
        const char label = recipe.operands[i][dim];
        if (label != kWhole) sizes[all.find(label)] = call.sizes(i)[dim];
      }
    }
    weigh_by_share(recipe, all, sizes);
  }
  return call.plan(recipe);
}

Plan plan_margin_loss(const ShardedCall& call) {
  const size_t self = call.operand("self");
  if (call.dims(self) != 2) return call.gathering();
  const int64_t reduction = call["reduction"].toInt();
  const Labels losses = reduction == at::Reduction::None ? "n" : "";
  Recipe recipe;
  recipe.operands = {"n_", "n", "_"};
  recipe.results = {losses};
  if (call.name().ends_with("backward")) {
    recipe.operands.insert(recipe.operands.begin(), losses);
    recipe.results = {"n_"};
  }
  if (reduction == at::Reduction::Mean) weigh_by_share(recipe, "n", call.sizes(self));
  return call.plan(recipe);
}

}  // namespace

void add_losses(Table& table) {
  table.add({"nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"},
            plan_likelihood);
  table.add({"multi_margin_loss", "multi_margin_loss_backward"}, plan_margin_loss);
  table.add(
      {"mse_loss", "mse_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward", "huber_loss",
       "huber_loss_backward", "binary_cross_entropy", "binary_cross_entropy_backward",
       "binary_cross_entropy_with_logits", "soft_margin_loss", "soft_margin_loss_backward"},
      plan_elementwise_loss);
}

}  // namespace headrace::shard
