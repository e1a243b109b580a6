#include "headrace/shard/rules/table.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/shapes.h"
#include "headrace/shard/move.h"
#include "headrace/shard/uniform.h"

namespace headrace::shard {
namespace {

const Table& operator_table() {
  static const Table table = [] {
    Table all;
    for (const auto add :
         {add_assembly, add_attention, add_convolutions, add_creation, add_experts, add_indexing,
          add_linear_algebra, add_losses, add_normalization, add_optimizers, add_pointwise,
          add_matmuls, add_queries, add_recurrent, add_reductions, add_views}) {
      add(all);
    }
    return all;
  }();
  return table;
}

std::string_view without_underscore(std::string_view name) {
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

// Not every in-place form carries the tag.
bool is_pointwise(const Operator& op) {
  const c10::OperatorName& name = op.operator_name();
  const auto functional = c10::Dispatcher::singleton().findSchema(
      {std::string(without_underscore(name.name)), name.overload_name});
  return op.hasTag(at::Tag::pointwise) || (functional && functional->hasTag(at::Tag::pointwise));
}

size_t count_outs(const c10::FunctionSchema& schema) {
  return std::ranges::count_if(schema.arguments(), &c10::Argument::is_out);
}

// The overload that returns what this one writes to its `out` arguments.
std::optional<Operator> functional_form(const Operator& op) {
  const auto& formals = op.schema().arguments();
  const size_t outs = count_outs(op.schema());
  const auto is_same = [](const c10::Argument& left, const c10::Argument& right) {
    return left.name() == right.name() && *left.type() == *right.type();
  };
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name != op.operator_name().name) continue;
    std::optional<Operator> other = c10::Dispatcher::singleton().findSchema(name);
    if (!other || other->schema().is_mutable() || other->schema().returns().size() != outs ||
        op.schema().returns().size() != outs) {
      continue;
    }
    const auto& theirs = other->schema().arguments();
    if (std::equal(theirs.begin(), theirs.end(), formals.begin(), formals.end() - outs, is_same)) {
      return other;
    }
  }
  return std::nullopt;
}

bool computes_in_dtype_of_out(const Operator& op) {
  static const std::set<std::string> names{"aten::sum",  "aten::nansum", "aten::mean",
                                           "aten::prod", "aten::cumsum", "aten::cumprod"};
  return names.contains(op.schema().name());
}

Plan through_functional(const Operator& functional) {
  return [functional, takes_dtype = computes_in_dtype_of_out(functional)](const Invocation& call) {
    if (takes_dtype && !call.has("dtype")) call["dtype"] = call.tensor("out").scalar_type();
    const auto first_out = call.stack.begin() + std::ssize(functional.schema().arguments());
    Stack results(call.stack.begin(), first_out);
    functional.callBoxed(results);
    call.stack.erase(call.stack.begin(), first_out);
    for (size_t i = 0; i < results.size(); ++i) {
      const at::Tensor& result = results[i].toTensor();
      const at::Tensor& out = call.stack[i].toTensor();
      TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), call.op.operator_name(),
                  ": a result of ", result.scalar_type(), " cannot be cast to ", out.scalar_type());
      out.resize_(result.sizes()).copy_(result);
    }
  };
}

Plan gathering_with_warning(const ShardedCall& call) {
  static std::mutex mutex;
  static std::set<std::string> warned;
  const std::string name = concat(call.op.operator_name());
  const auto is_new = [&] {
    const std::scoped_lock lock(mutex);
    return warned.insert(name).second;
  };
  if (!call.is_replicated() && is_new()) {
    warn(concat(name, " has no sharding rule, so every rank gathers its tensors and computes all ",
                "of it. That is correct but slow. Give it one with register_rule."));
  }
  return call.gathering();
}

Plan following(const ShardedCall& call, const UserRule& rule) {
  Recipe recipe = call.recipe(rule.text);
  recipe.whole = rule.whole;
  const bool has_results = !call.op.schema().returns().empty();
  if (!has_results) recipe.results.clear();
  const auto solution =
      recipe.fits ? layout::propagate(recipe, call.operands(), call.grid->shape()) : std::nullopt;
  if (solution && recipe.results.size() >= call.op.schema().returns().size()) {
    return call.plan(recipe, *solution);
  }
  std::vector<std::string> shapes;
  for (const Slot& slot : call.slots())
    shapes.push_back(slot.spec ? concat(slot.tensor.sizes()) : "None");
  fail<ArgumentError>(call.op.operator_name(), ": its rule \"", rule.text,
                      "\" does not fit operands ", "of shapes ", join(shapes), " and ",
                      counted(call.op.schema().returns().size(), "result"),
                      ". Give each tensor a term, with a letter for each dimension.");
}

bool returns_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

// For embeddings and `gather`, whose first operand would get that gradient.
Plan refusing_sparse_gradient(const ShardedCall& call, Plan plan) {
  const std::string_view flag = call.name() == "gather" ? "sparse_grad" : "sparse";
  const bool has_flag =
      call.name() == "gather" || call.name() == "embedding" || call.name() == "_embedding_bag";
  if (!has_flag || !call[flag].toBool()) return plan;
  return [flag, plan = std::move(plan)](const Invocation& call) {
    if (c10::GradMode::is_enabled() && call.stack[0].toTensor().requires_grad()) {
      fail<ArgumentError>(call.op.schema().name(), ": sharded tensors have no sparse gradients. ",
                          "Pass ", flag, "=False.");
    }
    plan(call);
  };
}

// From a term for each slot.
Recipe by_operand(Recipe recipe, const ShardedCall& call) {
  recipe.operands.resize(call.slots().size());
  for (size_t slot = call.slots().size(); slot-- > 0;) {
    if (graph::is_operand(call.slots()[slot].tensor)) continue;
    recipe.operands.erase(recipe.operands.begin() + static_cast<ptrdiff_t>(slot));
    for (std::vector<size_t>* list : {&recipe.linear, &recipe.addends, &recipe.unread}) {
      std::erase(*list, slot);
      for (size_t& each : *list) each -= each > slot ? 1 : 0;
    }
  }
  return recipe;
}

}  // namespace

void Table::add(std::initializer_list<std::string_view> names, const Planner& planner) {
  for (const std::string_view name : names) planners_.emplace(name, planner);
}

void Table::add(std::initializer_list<std::string_view> names, std::string_view rule) {
  add(names, [rule](const ShardedCall& call) { return call.plan(call.recipe(rule)); });
}

const Planner* Table::find(const ShardedCall& call) const {
  if (!dispatch::is_aten(call.op)) return nullptr;
  for (const std::string_view name : {call.name(), without_underscore(call.name())}) {
    auto found = planners_.find(concat(name, '.', call.op.schema().overload_name()));
    if (found == planners_.end()) found = planners_.find(name);
    if (found != planners_.end()) return &found->second;
  }
  return nullptr;
}

Plan plan_for(const ShardedCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const Planner* planner = operator_table().find(call);
  const bool is_query = call.name() == "_fused_sdp_choice";
  if (!is_query && dispatch::is_random(call.op, call.stack)) return plan_random(call);
  if (const auto rule = call.grid->rank()->rule_for(concat(call.op.operator_name()))) {
    return following(call, *rule);
  }
  if (count_outs(schema) > 0) {
    const std::optional<Operator> functional = functional_form(call.op);
    return functional ? through_functional(*functional) : gathering_with_warning(call);
  }
  if (planner != nullptr) return refusing_sparse_gradient(call, (*planner)(call));
  if (is_pointwise(call.op)) return plan_pointwise(call);
  if (schema.name().starts_with("aten::_foreach_")) return plan_foreach(call);
  if (returns_view(schema)) return plan_unknown_view(call);
  return refusing_sparse_gradient(call, gathering_with_warning(call));
}

std::optional<Recipe> describe(const Operator& op, Stack arguments) {
  static const std::shared_ptr<Grid> kNoGrid;
  const ShardedCall call({kNoGrid, op, arguments});
  const Planner* planner = operator_table().find(call);
  if (count_outs(op.schema()) > 0) return std::nullopt;
  if (const auto rule = RankState::current()->rule_for(concat(op.operator_name()))) {
    Recipe recipe = call.recipe(rule->text);
    recipe.whole = rule->whole;
    std::ignore = call.plan(recipe);
  } else if (dispatch::is_move(op)) {
    std::ignore = call.plan(call.recipe(move_of(arguments.back()).rule()));
  } else if (const std::optional<std::string> uniform = uniform_rule(op, arguments)) {
    std::ignore = call.plan(call.recipe(*uniform));
  } else if (dispatch::is_aten(op) && call.has("size") && call.name() != "affine_grid_generator") {
    describe_creation(call);
  } else if (planner != nullptr) {
    (*planner)(call);
  } else if (is_pointwise(op)) {
    plan_pointwise(call);
  } else if (dispatch::is_aten(op) && dispatch::is_random(op, arguments)) {
    describe_random(call);
  }
  return call.noted_recipe() ? std::optional(by_operand(*call.noted_recipe(), call)) : std::nullopt;
}

Plan composed(std::function<Stack(const Invocation&)> results) {
  return [results = std::move(results)](const Invocation& call) { call.stack = results(call); };
}

bool keeps_sums(const ShardedCall& call, size_t operand) {
  const c10::ScalarType dtype = call.slots()[operand].tensor.scalar_type();
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

void weigh_by_share(Recipe& recipe, const Labels& labels, const Sizes& sizes) {
  recipe.averaged = labels;
  recipe.kernel = [labels, sizes](const LocalCall& call) {
    call.run();
    double share = 1;
    for (size_t i = 0; i < labels.size(); ++i) {
      if (labels[i] == kWhole || sizes[i] == 0) continue;
      share *=
          static_cast<double>(call.ranges.at(labels[i]).length) / static_cast<double>(sizes[i]);
    }
    if (share != 1) call.stack[0].toTensor().mul_(share);
  };
}

at::Tensor widened(const at::Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(c10::kFloat) : tensor;
}

at::Tensor probe_of(const Spec& spec, c10::ScalarType dtype, c10::Device device) {
  return dispatch::make_phantom(
      {.sizes = c10::DimVector(spec.sizes.begin(), spec.sizes.end()),
       .strides = c10::DimVector(spec.strides.begin(), spec.strides.end()),
       .offset = spec.offset,
       .dtype = dtype,
       .device = device});
}

}  // namespace headrace::shard
