// Reductions, and other operators that work along dimensions.
#include <algorithm>
#include <cmath>

#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

using layout::Reduction;

bool keeps_dims(const Invocation& call) { return call.has("keepdim") && call["keepdim"].toBool(); }

Sizes reduced_dims(const ShardedCall& call) { return call.dim_list("dim", call.dims()); }

Recipe reducing(const ShardedCall& call, Reduction reduction = Reduction::sum) {
  Recipe recipe;
  recipe.operands = {call.labels()};
  Labels result = with_whole(call.labels(), reduced_dims(call));
  if (!keeps_dims(call)) std::erase(result, kWhole);
  recipe.results.assign(call.op.schema().returns().size(), result);
  recipe.reduction = reduction;
  return recipe;
}

Planner combining(Reduction reduction) {
  return [reduction](const ShardedCall& call) { return call.plan(reducing(call, reduction)); };
}

// For these an empty list names no dimension.
Planner logical(Reduction reduction) {
  return [reduction](const ShardedCall& call) {
    const bool is_none = call.has("dim") && call["dim"].isList() && call["dim"].toListRef().empty();
    return is_none ? plan_pointwise(call) : call.plan(reducing(call, reduction));
  };
}

Plan plan_sum(const ShardedCall& call) {
  Recipe recipe = reducing(call);
  const bool casts =
      call.has("dtype") && call["dtype"].toScalarType() != call.slots()[0].tensor.scalar_type();
  if (keeps_sums(call, 0) && !casts) recipe.linear = {0};
  if (call.name() == "mean" &&
      (!call.is_across_ranks() || call.is_divided(0, reduced_dims(call)))) {
    Labels averaged(call.dims(), kWhole);
    for (const int64_t dim : reduced_dims(call)) averaged[dim] = recipe.operands[0][dim];
    weigh_by_share(recipe, averaged, call.sizes());
  }
  return call.plan(recipe);
}

std::function<Stack(const Invocation&)> mean_by_sum(c10::ScalarType dtype, const Sizes& dims) {
  return [dtype, dims](const Invocation& call) {
    const at::Tensor values = widened(call.tensor("self").to(dtype));
    int64_t count = 1;
    for (const int64_t dim : dims) count *= values.size(dim);
    const at::Tensor total = values.sum(dims, keeps_dims(call));
    // Dividing by a tensor reduces the terms first, so they cancel before they are rounded.
    return Stack{total.div(total.new_full({}, count)).to(dtype)};
  };
}

// A rank's term would overflow or be rounded in a short float, where the whole is not.
Planner rounding_once(Planner planner) {
  return [planner = std::move(planner)](const ShardedCall& call) -> Plan {
    const c10::ScalarType dtype =
        call.has("dtype") ? call["dtype"].toScalarType() : call.slots()[0].tensor.scalar_type();
    const bool has_terms =
        call.is_divided(0, reduced_dims(call)) || call.spec().layout.pending != 0;
    if (!has_terms || !c10::isReducedFloatingType(dtype)) return planner(call);
    if (call.name() == "mean") return composed(mean_by_sum(dtype, reduced_dims(call)));
    return [dtype](const Invocation& call) {
      call["self"] = call.tensor("self").to(dtype).to(c10::kFloat);
      call["dtype"] = c10::IValue();
      call.op.callBoxed(call.stack);
      call.stack[0] = call.stack[0].toTensor().to(dtype);
    };
  };
}

Plan with_reduced_whole(const ShardedCall& call) {
  Recipe recipe = reducing(call);
  recipe.operands[0] = with_whole(call.labels(), reduced_dims(call));
  return call.plan(recipe);
}

using Formula = Stack (*)(const Invocation& call, const Sizes& dims);

// Across ranks it is a formula of sums and maxima.
Planner unless_divided(Formula formula) {
  return [formula](const ShardedCall& call) {
    const Sizes dims = reduced_dims(call);
    const bool applies =
        call.is_divided(0, dims) && keeps_sums(call, 0) && layout::product_of(call.sizes()) > 0;
    if (!applies) return with_reduced_whole(call);
    return composed([formula, dims](const Invocation& call) { return formula(call, dims); });
  };
}

Stack norm(const Invocation& call, const Sizes& dims) {
  const std::string_view name = call.op.schema().argumentIndexWithName("ord") ? "ord" : "p";
  const double order = call.has(name) ? call[name].toScalar().toDouble() : 2;
  const at::Tensor& self = call.tensor("self");
  const c10::ScalarType dtype =
      call.has("dtype") ? call["dtype"].toScalarType() : self.scalar_type();
  const at::Tensor sizes = widened(self.to(dtype)).abs();
  const bool keep = keeps_dims(call);
  at::Tensor result;
  if (std::isinf(order)) {
    result = order > 0 ? sizes.amax(dims, keep) : sizes.amin(dims, keep);
  } else if (order == 0) {
    result = sizes.ne(0).sum(dims, keep);
  } else {
    result = sizes.pow(order).sum(dims, keep).pow(1 / order);
  }
  return {result.to(c10::toRealValueType(dtype))};
}

// var, std, var_mean and std_mean.
Stack spread(const Invocation& call, const Sizes& dims) {
  const at::Tensor& self = call.tensor("self");
  const at::Tensor values = widened(self);
  const at::Tensor mean = values.mean(dims, /*keepdim=*/true);
  const double correction = call.has("correction") ? call["correction"].toScalar().toDouble() : 1;
  const int64_t count = self.numel() / mean.numel();
  const at::Tensor variance = values.sub(mean)
                                  .abs()
                                  .square()
                                  .sum(dims, keeps_dims(call))
                                  .div(std::max(0., static_cast<double>(count) - correction));
  const bool is_root = call.op.schema().name().starts_with("aten::std");
  Stack results{
      (is_root ? variance.sqrt() : variance).to(c10::toRealValueType(self.scalar_type()))};
  if (call.op.schema().returns().size() == 1) return results;
  results.emplace_back((keeps_dims(call) ? mean : mean.squeeze(dims)).to(self.scalar_type()));
  return results;
}

Stack log_sum_exp(const Invocation& call, const Sizes& dims) {
  const at::Tensor values = widened(call.tensor("self"));
  const at::Tensor peak = values.is_complex() ? values.abs().amax(dims, true).mul(0)
                                              : values.amax(dims, /*keepdim=*/true);
  const at::Tensor shift = peak.masked_fill(peak.isinf(), 0);
  const at::Tensor total = values.sub(shift).exp().sum(dims, /*keepdim=*/true).log().add(shift);
  return {(keeps_dims(call) ? total : total.squeeze(dims)).to(call.tensor("self").scalar_type())};
}

// Every tensor is whole along the dimensions that an argument names.
Planner along(std::string_view argument, bool keeps_order = false) {
  return [=](const ShardedCall& call) {
    const Labels labels = with_whole(call.labels(), call.dim_list(argument, call.dims()));
    Recipe recipe;
    recipe.operands.assign(call.slots().size(), labels);
    recipe.results.assign(call.op.schema().returns().size(), labels);
    if (keeps_order) recipe.orders.assign(recipe.results.size(), call.spec().order);
    return call.plan(recipe);
  };
}

// Each slice along the dimension has a norm of its own.
Plan plan_renorm(const ShardedCall& call) {
  Labels labels(call.dims(), kWhole);
  labels[call.dim("dim", call.dims())] = 'n';
  return call.plan(call.recipe(labels + "->" + labels));
}

}  // namespace

void add_reductions(Table& table) {
  table.add({"sum", "mean"}, rounding_once(plan_sum));
  table.add({"nansum"}, rounding_once(combining(Reduction::sum)));
  table.add({"count_nonzero"}, combining(Reduction::sum));
  table.add({"prod"}, rounding_once(combining(Reduction::product)));
  table.add({"amax", "max."}, combining(Reduction::maximum));
  table.add({"amin", "min."}, combining(Reduction::minimum));
  table.add({"any", "_is_any_true"}, logical(Reduction::maximum));
  table.add({"all", "_is_all_true"}, logical(Reduction::minimum));
  table.add({"max.dim", "min.dim", "argmax", "argmin", "aminmax", "median", "nanmedian", "kthvalue",
             "mode"},
            with_reduced_whole);
  table.add({"linalg_vector_norm", "norm"}, unless_divided(norm));
  table.add({"var", "std", "var_mean", "std_mean"}, unless_divided(spread));
  table.add({"logsumexp"}, unless_divided(log_sum_exp));
  table.add({"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "_logcumsumexp", "topk",
             "glu", "glu_backward", "_safe_softmax"},
            along("dim"));
  table.add({"sort"}, along("dim", /*keeps_order=*/true));
  table.add({"flip"}, along("dims", /*keeps_order=*/true));
  table.add({"_fft_r2c", "_fft_c2r", "_fft_c2c", "linalg_cross"}, along("dim"));
  table.add({"renorm"}, plan_renorm);
  table.add({"roll"}, along("dims"));
}

}  // namespace headrace::shard
