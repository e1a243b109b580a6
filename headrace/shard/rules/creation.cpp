// Copies, fills, and tensors that are made after another.
#include <algorithm>

#include "headrace/graph/traits.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

Order order_asked(const ShardedCall& call) {
  const auto format = call.has("memory_format") ? call["memory_format"].toMemoryFormat()
                                                : c10::MemoryFormat::Preserve;
  if (format == c10::MemoryFormat::Preserve) return call.spec().order;
  Order order = layout::row_major(call.dims());
  if (format != c10::MemoryFormat::Contiguous && order.size() > 2) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());  // the channels go last
  }
  return order;
}

Recipe like_self(const ShardedCall& call) {
  Recipe recipe = call.broadcasting(1);
  recipe.orders = {order_asked(call)};
  return recipe;
}

// Rounding each term would differ from rounding their sum.
bool is_exact_cast(c10::ScalarType from, c10::ScalarType to) {
  return from == to || (c10::isFloatingType(from) && c10::isFloatingType(to) &&
                        c10::elementSize(to) > c10::elementSize(from));
}

Plan plan_conversion(const ShardedCall& call) {
  Recipe recipe = like_self(call);
  const c10::ScalarType dtype = call.slots()[0].tensor.scalar_type();
  if (is_exact_cast(dtype, call.has("dtype") ? call["dtype"].toScalarType() : dtype)) {
    recipe.linear = {0};
  }
  return call.plan(recipe);
}

// Autograd keeps a gradient or copies it, by who else holds it on this rank. So both of its ways to
// copy keep the identity: `clone`, and `new_empty_strided` with `copy_`.
Plan plan_clone(const ShardedCall& call) {
  return [plan = plan_conversion(call)](const Invocation& call) {
    const IdentityScope scope(identity_of(call.stack[0].toTensor()));
    plan(call);
  };
}

Plan plan_like(const ShardedCall& call) {
  Recipe recipe = like_self(call);
  recipe.unread = {0};
  return call.plan(recipe);
}

Plan plan_overwriting(const ShardedCall& call) {
  Recipe recipe = like_self(call);
  recipe.unread = {0};
  const std::vector<Slot>& slots = call.slots();
  if (call.name().starts_with("zero")) recipe.linear = {0};
  if (call.name() == "copy_" &&
      is_exact_cast(slots[1].tensor.scalar_type(), slots[0].tensor.scalar_type())) {
    recipe.linear = {0, 1};
  }
  return call.plan(recipe);
}

Plan plan_copy(const ShardedCall& call) {
  return [plan = plan_overwriting(call)](const Invocation& call) {
    if (LocalShard* target = LocalShard::of(call.stack[0].toTensor())) {
      target->identify_if_blank(identity_of(call.stack[1].toTensor()));
    }
    plan(call);
  };
}

// Backward formulas make a gradient so, and then scatter into it. It is cut where it has the
// model's sizes.
Stack new_tensor(const Invocation& call) {
  const LocalShard& model = *LocalShard::of(call.tensor("self"));
  const Sizes sizes = call["size"].toIntVector();
  for (const int64_t size : sizes) TORCH_CHECK(size >= 0, "A tensor cannot have a size of ", size);
  Layout layout = Layout::replicated(sizes);
  for (size_t dim = 0; sizes.size() == model.layout().dims.size() && dim < sizes.size(); ++dim) {
    if (sizes[dim] == model.spec()->sizes[dim]) layout.dims[dim] = model.layout().dims[dim];
  }
  SpecPointer spec = call.grid->dense_spec(layout, layout::row_major(sizes.size()));
  if (call.has("stride")) {
    const Sizes strides = call["stride"].toIntVector();
    TORCH_CHECK(strides.size() == sizes.size(), "Give as many strides as sizes");
    spec = call.grid->spec(layout, strides, 0);
    const bool is_dense =
        layout::same_strides(sizes, strides, layout::dense_strides(sizes, spec->order));
    if (!is_dense) spec = call.grid->spec(Layout::replicated(sizes), strides, 0);
    call["stride"] = is_dense ? spec->local_strides : strides;
  }
  const IdentityScope scope(call.has("stride") ? kBlank : IdentityScope::current());
  call["size"] = spec->local_sizes;
  if (!call.has("dtype")) call["dtype"] = call.tensor("self").scalar_type();
  call["self"] = at::Tensor(model.memory());
  call.op.callBoxed(call.stack);
  return {LocalShard::wrap(call.grid, spec, call.stack[0].toTensor())};
}

}  // namespace

void describe_creation(const ShardedCall& call) {
  if (!graph::is_one_of(
          call.op, {"full", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
                    "normal", "ones", "rand", "randint", "randn", "zeros"})) {
    return;
  }
  Recipe recipe;
  recipe.results = {layout::numbered_labels(call["size"].toListRef().size())};
  recipe.size_arguments = {{"size", recipe.results[0]}};
  std::ignore = call.plan(recipe);
}

void add_creation(Table& table) {
  table.add({"clone"}, plan_clone);
  table.add({"_to_copy"}, plan_conversion);
  table.add({"empty_like", "zeros_like", "ones_like", "full_like"}, plan_like);
  table.add({"copy_"}, plan_copy);
  table.add({"fill", "zero"}, plan_overwriting);
  table.add({"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"},
            [](const ShardedCall& /*call*/) { return composed(new_tensor); });
}

}  // namespace headrace::shard
