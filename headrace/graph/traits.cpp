#include "headrace/graph/traits.h"

#include <algorithm>

namespace headrace::graph {
namespace {

bool mentions_tensor(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), mentions_tensor);
}

bool has_tensor(const std::vector<c10::Argument>& formals) {
  return std::ranges::any_of(formals, mentions_tensor, &c10::Argument::type);
}

bool is_view(const Operator& op) {
  const auto& returns = op.schema().returns();
  return op.hasTag(at::Tag::inplace_view) ||
         is_one_of(op, {"_unsafe_view", "resize_", "resize_as_", "set_"}) ||
         (returns.size() == 1 && returns[0].alias_info() != nullptr && !op.schema().is_mutable() &&
          dispatch::is_aten(op));
}

}  // namespace

bool is_one_of(const Operator& op, std::initializer_list<std::string_view> names) {
  const std::string_view name = op.schema().name();
  return name.starts_with("aten::") && std::ranges::find(names, name.substr(6)) != names.end();
}

Role role_of(const Operator& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (is_one_of(op, {"empty", "empty_strided", "lift_fresh"}) && !schema.is_mutable()) {
    return Role::allocation;
  }
  if (is_view(op) || schema.name().starts_with("profiler::") ||
      is_one_of(
          op, {"is_same_size", "is_pinned", "is_set_to", "dense_dim", "sparse_dim", "record_stream",
               "_fused_sdp_choice", "_has_same_storage_numel", "_assert_tensor_metadata"})) {
    return Role::metadata;
  }
  if (schema.is_mutable() || has_tensor(schema.returns())) return Role::compute;
  if (!has_tensor(schema.arguments())) return Role::metadata;
  return schema.returns().empty() ? Role::effect : Role::read;
}

bool writes_argument(const Operator& op, size_t index) {
  const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
  return alias != nullptr && alias->isWrite();
}

bool ignores_contents(const Operator& op, size_t index) {
  if (op.schema().arguments()[index].is_out()) return dispatch::is_aten(op);
  return index == 0 && is_one_of(op, {"empty_like",   "zeros_like", "ones_like",
                                      "full_like",    "rand_like",  "randn_like",
                                      "randint_like", "new_empty",  "new_empty_strided",
                                      "new_zeros",    "new_ones",   "new_full",
                                      "copy_",        "fill_",      "zero_",
                                      "bernoulli_",   "normal_",    "uniform_",
                                      "exponential_", "random_"});
}

bool rejects_zeros(const Operator& op) { return is_one_of(op, {"multinomial"}); }

bool has_dynamic_shape(const Operator& op) {
  return op.hasTag(at::Tag::dynamic_output_shape) || is_one_of(op, {"_pack_padded_sequence"});
}

}  // namespace headrace::graph
