#include "headrace/shard/call.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>

#include "headrace/base/text.h"
#include "headrace/shard/execution.h"

namespace headrace::shard {
namespace {

bool is_tensor_type(const c10::TypePtr& type) {
  if (type->kind() == c10::TypeKind::OptionalType) return is_tensor_type(type->containedType(0));
  return type->kind() == c10::TypeKind::TensorType;
}

// Normalizations update their running statistics, and their schemas do not say so.
bool is_written_by(const Invocation& call, const c10::Argument& formal) {
  if (formal.alias_info() != nullptr) return formal.alias_info()->isWrite();
  const std::string& name = call.op.schema().name();
  if (!formal.name().starts_with("running_") || name.find("backward") != std::string::npos) {
    return false;
  }
  return call.has("training") ? call["training"].toBool() : name.find("_no_") == std::string::npos;
}

SpecPointer plain_spec(const at::Tensor& tensor) {
  return std::make_shared<Spec>(Spec{.layout = Layout::replicated(tensor.sizes().vec()),
                                     .sizes = tensor.sizes().vec(),
                                     .strides = tensor.strides().vec(),
                                     .order = layout::order_of(tensor.sizes(), tensor.strides())});
}

}  // namespace

ShardedCall::ShardedCall(const Invocation& invocation) : Invocation(invocation) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  for (size_t i = 0; i < formals.size(); ++i) {
    const auto add = [&](const c10::IValue& value, std::optional<size_t> item) {
      Slot& slot = slots_.emplace_back(Slot{.argument = i, .item = item});
      if (!value.isTensor() || !value.toTensor().defined()) return;
      slot.tensor = value.toTensor();
      slot.spec = is_across_ranks() ? spec_of(slot.tensor, *grid) : plain_spec(slot.tensor);
      slot.is_written = is_written_by(*this, formals[i]);
    };
    if (is_tensor_type(formals[i].type())) add(stack[i], std::nullopt);
    if (!stack[i].isList() || !is_tensor_type(stack[i].toList().elementType())) continue;
    const c10::ArrayRef<c10::IValue> items = stack[i].toListRef();
    for (size_t item = 0; item < items.size(); ++item) add(items[item], item);
  }
}

std::string_view ShardedCall::name() const {
  const std::string_view full = op.schema().name();
  return full.substr(full.find("::") + 2);
}

size_t ShardedCall::operand(std::string_view argument) const {
  const auto index = static_cast<size_t>(op.schema().argumentIndexWithName(argument).value());
  return std::ranges::find(slots_, index, &Slot::argument) - slots_.begin();
}

size_t ShardedCall::dim(std::string_view argument, size_t count) const {
  return c10::maybe_wrap_dim((*this)[argument].toInt(), static_cast<int64_t>(count));
}

Sizes ShardedCall::dim_list(std::string_view argument, size_t count) const {
  Sizes list;
  if (has(argument)) {
    const c10::IValue& value = (*this)[argument];
    list = value.isInt() ? Sizes{value.toInt()} : value.toIntVector();
  }
  for (int64_t& each : list) each = c10::maybe_wrap_dim(each, static_cast<int64_t>(count));
  return list.empty() || count == 0 ? layout::row_major(count) : list;
}

bool ShardedCall::is_divided(size_t operand, const Sizes& dims) const {
  const std::vector<layout::Division>& all = spec(operand).layout.dims;
  return std::ranges::any_of(dims, [&](int64_t dim) { return layout::is_divided(all.at(dim)); });
}

bool ShardedCall::is_replicated() const {
  return is_across_ranks() && std::ranges::all_of(slots_, [](const Slot& slot) {
           return !slot.spec || slot.spec->layout.is_replicated();
         });
}

Recipe ShardedCall::recipe(std::string_view rule) const {
  layout::Shapes shapes;
  for (const Slot& slot : slots_) {
    shapes.push_back(slot.spec ? std::optional(slot.spec->sizes) : std::nullopt);
  }
  std::optional<layout::Rule> parsed = layout::parse_rule(rule, shapes);
  return {parsed.value_or(layout::Rule()), parsed.has_value()};
}

Recipe ShardedCall::broadcasting(size_t results) const {
  Recipe made = recipe(layout::broadcasting_rule(slots_.size(), results));
  made.results.resize(results);
  made.accepts_anything = true;
  return made;
}

std::vector<layout::Operand> ShardedCall::operands() const {
  std::vector<layout::Operand> operands;
  operands.reserve(slots_.size());
  for (const Slot& slot : slots_) {
    operands.push_back(
        {slot.spec ? std::optional(slot.spec->layout) : std::nullopt, slot.is_written});
  }
  return operands;
}

Plan ShardedCall::plan(const Recipe& recipe) const {
  if (!is_across_ranks()) {
    if (recipe.fits && !recipe.results.empty()) noted_ = recipe;
    return {};
  }
  const bool is_dense = std::ranges::all_of(
      slots_, [](const Slot& slot) { return !slot.spec || slot.tensor.layout() == c10::kStrided; });
  if (recipe.fits && is_dense) {
    const auto solution = layout::propagate(recipe, operands(), grid->shape());
    if (solution) return plan(recipe, *solution);
  }
  return plan(Recipe(), layout::propagate(Recipe(), operands(), grid->shape()).value());
}

Plan ShardedCall::plan(const Recipe& recipe, const layout::Solution& solution) const {
  return plan_execution(*this, recipe, solution);
}

Labels broadcast_labels(const Labels& labels, const Sizes& target, const Sizes& sizes) {
  Labels result(sizes.size(), kWhole);
  for (size_t back = 1; back <= std::min(sizes.size(), target.size()); ++back) {
    const int64_t size = sizes[sizes.size() - back];
    if (size != 1 || target[target.size() - back] == 1) {
      result[sizes.size() - back] = labels[labels.size() - back];
    }
  }
  return result;
}

Recipe by_names(const ShardedCall& call, const std::map<std::string_view, Labels>& labels) {
  Recipe recipe;
  for (const Slot& slot : call.slots()) {
    const auto found = labels.find(call.op.schema().arguments()[slot.argument].name());
    recipe.operands.push_back(found != labels.end() ? found->second : Labels());
  }
  return recipe;
}

Labels with_whole(Labels labels, const Sizes& dims) {
  for (const int64_t dim : dims) {
    if (dim < std::ssize(labels)) labels[dim] = kWhole;
  }
  return labels;
}

}  // namespace headrace::shard
