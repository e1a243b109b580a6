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
  if (op.schema().name() == "headrace::uniform_like") return true;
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

bool is_linear(const Graph& graph, const Node& node, c10::function_ref<bool(ValueId)> varies) {
  // The rest of a buffer that it writes a part of would be a constant term.
  for (const Argument& argument : node.arguments) {
    for (size_t i = 0; i < argument.updates.size(); ++i) {
      const Ref& old = argument.refs[i];
      if (old.value != kBlank && !varies(old.value) && !old.type.covers(graph.type(old.value)))
        return false;
    }
  }
  const auto count = std::ranges::count_if(node.inputs(), varies);
  const auto is_at = [&](size_t index) {
    const Ref* ref = index < node.arguments.size() ? node.operand(index) : nullptr;
    return ref != nullptr && ref->value != kBlank && varies(ref->value);
  };
  if (is_one_of(node.op, {"add", "add_", "sub", "sub_"})) return is_at(0) && is_at(1);
  if (count != 1) return false;
  if (is_one_of(node.op, {"bmm", "dot", "mm", "mul", "mul_", "mv"})) return true;
  if (is_one_of(node.op, {"copy_"})) return is_at(1) && node.operand(0)->value == kBlank;
  if (is_one_of(node.op, {"masked_fill", "masked_fill_"})) {
    const c10::IValue& filler = node.arguments[2].constant;
    return is_at(0) && filler.isScalar() && filler.toScalar().equal(0);
  }
  return is_at(0) && node.argument("rounding_mode") == nullptr &&
         is_one_of(node.op, {"_log_softmax_backward_data",
                             "_softmax_backward_data",
                             "_to_copy",
                             "clone",
                             "cumsum",
                             "diag_embed",
                             "div",
                             "div_",
                             "flip",
                             "gather",
                             "index",
                             "index_select",
                             "mean",
                             "neg",
                             "repeat",
                             "roll",
                             "select_backward",
                             "sigmoid_backward",
                             "slice_backward",
                             "sum",
                             "tanh_backward",
                             "tril",
                             "triu"});
}

}  // namespace headrace::graph
