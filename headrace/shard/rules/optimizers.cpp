// Operators on lists of tensors. Each position is a pointwise operator, and one call serves all.
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <unordered_map>

#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// Solves each position of the lists on its own. Tensors outside the lists are whole.
Plan by_position(const ShardedCall& call, Recipe recipe) {
  const std::vector<layout::Operand> operands = call.operands();
  layout::Solution whole = layout::propagate(Recipe(), operands, call.grid->shape()).value();
  std::map<size_t, std::vector<size_t>> positions;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Slot& slot = call.slots()[i];
    if (slot.item && slot.spec) positions[*slot.item].push_back(i);
  }
  for (const auto& [item, members] : positions) {
    layout::Shapes shapes;
    std::vector<layout::Operand> group;
    for (const size_t i : members) {
      shapes.emplace_back(call.sizes(i));
      group.push_back(operands[i]);
    }
    const std::string text = layout::broadcasting_rule(members.size(), 1);
    const auto solution =
        layout::propagate(layout::parse_rule(text, shapes).value(), group, call.grid->shape());
    if (!solution) return call.gathering();
    for (size_t i = 0; i < members.size(); ++i) whole.operands[members[i]] = solution->operands[i];
    whole.results.push_back(solution->results[0]);
    recipe.orders.push_back(call.spec(members[0]).order);
  }
  return call.plan(recipe, whole);
}

struct Place {
  size_t argument = 0;
  size_t item = 0;
  bool is_written = false;
};

// Whether one position writes to a tensor that another uses. Written places come first.
bool positions_interfere(const Stack& stack, const std::vector<Place>& places) {
  std::unordered_map<const LocalShard*, size_t> writers;
  for (const auto& [argument, item, is_written] : places) {
    const LocalShard* local_shard = LocalShard::of(stack[argument].toListRef()[item].toTensor());
    if (local_shard == nullptr) continue;
    const auto writer = is_written ? writers.try_emplace(&local_shard->root(), item).first
                                   : writers.find(&local_shard->root());
    if (writer != writers.end() && writer->second != item) return true;
  }
  return false;
}

void run_each_position(const Invocation& call) {
  for (int64_t item = 0; item < std::ssize(call.stack[0].toListRef()); ++item) {
    Stack stack = call.stack;
    for (c10::IValue& value : stack) {
      if (!value.isList() || value.toListRef().empty()) continue;
      c10::impl::GenericList one(value.toList().elementType());
      one.push_back(value.toListRef().at(item));
      value = one;
    }
    if (const Invocation part{call.grid, call.op, stack};
        part.has("scalars") && part["scalars"].isTensor()) {
      part["scalars"] = part.tensor("scalars").narrow(0, item, 1);
    }
    call.op.callBoxed(stack);
  }
  call.stack.clear();
}

Planner for_each(at::Tensor (*function)(const Invocation&, const at::Tensor&)) {
  return [function](const ShardedCall& /*call*/) {
    return composed([function](const Invocation& call) {
      std::vector<at::Tensor> tensors = call["self"].toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = function(call, tensor);
      return Stack{tensors};
    });
  };
}

at::Tensor norm_of(const Invocation& call, const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, call["ord"].toScalar(), std::nullopt, false,
                                call["dtype"].toOptional<c10::ScalarType>());
}

at::Tensor power_sum_of(const Invocation& call, const at::Tensor& tensor) {
  const auto dtype = call["dtype"].toOptional<c10::ScalarType>().value_or(tensor.scalar_type());
  return tensor.to(dtype).abs().pow(call["ord"].toScalar()).sum();
}

// All ranks must skip the step if any has found an infinity.
Plan plan_unscaling(const ShardedCall& call) {
  Recipe recipe;
  recipe.kernel = [](const LocalCall& call) {
    const at::Tensor found = call["found_inf"].toTensor();  // the call empties the stack
    call.run();
    const Layout whole = Layout::replicated(found.sizes().vec());
    layout::Axes all = 0;
    for (int axis = 0; axis < std::ssize(call.grid->shape()); ++axis) all |= layout::axis_bit(axis);
    found.copy_(call.grid->move(found, whole.with_pending(all, layout::Reduction::maximum), whole,
                                layout::row_major(found.dim())));
  };
  return by_position(call, recipe);
}

}  // namespace

// One call reads all that must move before it writes anything.
Plan plan_foreach(const ShardedCall& call) {
  Plan together = by_position(call, Recipe());
  if (!call.op.schema().returns().empty()) return together;
  std::vector<Place> places;
  for (const Slot& slot : call.slots()) {
    if (slot.item && slot.spec) places.push_back({slot.argument, *slot.item, slot.is_written});
  }
  std::ranges::partition(places, &Place::is_written);
  return [together = std::move(together), places = std::move(places)](const Invocation& call) {
    positions_interfere(call.stack, places) ? run_each_position(call) : together(call);
  };
}

void add_optimizers(Table& table) {
  table.add({"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}, plan_foreach);
  table.add({"_amp_foreach_non_finite_check_and_unscale_"}, plan_unscaling);
  table.add({"_foreach_norm"}, for_each(norm_of));
  table.add({"_foreach_powsum"}, for_each(power_sum_of));
  table.add({"_foreach_max"}, for_each([](const Invocation& /*call*/, const at::Tensor& each) {
              return each.max();
            }));
  table.add({"_foreach_mm"}, &ShardedCall::gathering);
}

}  // namespace headrace::shard
