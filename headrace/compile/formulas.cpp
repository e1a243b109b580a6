// Finds an operator's rule, and checks what no rule can handle.
#include "headrace/compile/formulas.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "headrace/compile/backends.h"
#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

Rule find_rule(std::string_view name) {
  static const auto rules = [] {
    std::unordered_map<std::string_view, Rule> all;
    for (const Rules& family : {arithmetic_rules(), activation_rules(), assembly_rules(),
                                reduction_rules(), normalization_rules(), loss_rules()}) {
      all.insert(family.begin(), family.end());
    }
    return all;
  }();
  constexpr std::string_view kNamespace = "aten::";
  if (!name.starts_with(kNamespace)) return nullptr;
  name.remove_prefix(kNamespace.size());
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto found = rules.find(name);
  return found != rules.end() ? found->second : nullptr;
}

// The tensors that it makes or, in place, the one that it overwrites whole.
std::vector<graph::Ref> results_of(const graph::Graph& graph, const graph::Node& node) {
  if (node.op.schema().is_mutable()) {
    const std::vector<graph::ValueId> outputs = node.outputs();
    if (outputs.size() != 1 || node.arguments[0].updates.empty()) return {};
    return {{.value = outputs[0], .type = node.operand(0)->type}};
  }
  std::vector<graph::Ref> results;
  results.reserve(node.results.size());
  for (const graph::ValueId value : node.results) {
    results.push_back(value == graph::kBlank ? graph::Ref{} : graph.ref(value));
  }
  return results;
}

// A new matrix with gaps between its rows.
bool is_padded(const graph::Node& node, const graph::TensorType& type) {
  return !node.op.schema().is_mutable() && type.dim() == 2 && type.strides[1] == 1 &&
         type.strides[0] > type.sizes[1];
}

bool suits_kernels(const graph::TensorType& type, c10::Device device) {
  return type.device == device && !type.negative && kernel_type(type.dtype) && type.numel() > 0 &&
         type.sizes.size() < Dims().size();
}

bool suits_kernels(const graph::Argument& argument, c10::Device device) {
  const c10::IValue& value = argument.constant;
  const bool is_complex =
      value.isComplexDouble() ||
      (value.isTensor() && value.toTensor().defined() && value.toTensor().is_complex());
  return !is_complex && std::ranges::all_of(argument.refs, [&](const graph::Ref& ref) {
    return ref.type.is_number || suits_kernels(ref.type, device);
  });
}

}  // namespace

std::optional<Formula> formula_of(const graph::Graph& graph, const graph::Node& node) {
  const Rule rule = find_rule(node.name());
  if (rule == nullptr || node.random) return std::nullopt;
  std::vector<graph::Ref> results = results_of(graph, node);
  std::optional<c10::Device> device;
  for (const graph::Ref& result : results) {
    if (result.value == graph::kBlank) continue;
    const graph::TensorType& whole = graph.type(result.value);
    device = device.value_or(whole.device);
    if (!suits_kernels(result.type, *device) || result.type.dtype != whole.dtype ||
        (!result.type.covers(whole) && !is_padded(node, whole)) ||
        graph.values[result.value].is_weight_cast) {
      return std::nullopt;
    }
  }
  const auto suits = [&](const graph::Argument& each) { return suits_kernels(each, *device); };
  if (!device || !has_kernels(*device) || !std::ranges::all_of(node.arguments, suits))
    return std::nullopt;
  Operands operands(node, std::move(results));
  const Computed first = rule(operands);
  return std::move(operands).finish(first);
}

}  // namespace headrace::compile
