// Finds an operator's rule, and checks what no rule can handle.
#include "headrace/compile/formulas.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "headrace/compile/formulas/rules.h"
#include "headrace/compile/launchers.h"

namespace headrace::compile {

using codegen::Opcode;
using codegen::Type;

Expression::Expression(Formula& code, codegen::Instruction instruction)
    : code_(&code), index_(static_cast<int>(code.body.size())) {
  code.body.push_back(instruction);
}

Expression Expression::load(Formula& code, Walk walk, Type type) {
  code.inputs.push_back(std::move(walk));
  return {code,
          {.opcode = Opcode::load, .type = type, .a = static_cast<int>(code.inputs.size()) - 1}};
}

Expression Expression::scalar(Formula& code, Scalar value, Type type) {
  code.scalars.push_back(value);
  return {code,
          {.opcode = Opcode::scalar, .type = type, .a = static_cast<int>(code.scalars.size()) - 1}};
}

Expression Expression::to(Type type) const {
  if (type == this->type()) return *this;
  return {*code_, {.opcode = Opcode::cast, .type = type, .a = index_}};
}

Expression Expression::apply(Opcode opcode) const {
  return {*code_, {.opcode = opcode, .type = type(), .a = index_}};
}

Expression Expression::apply(Opcode opcode, Expression other) const {
  const bool compares = opcode == Opcode::less || opcode == Opcode::less_equal ||
                        opcode == Opcode::equal || opcode == Opcode::not_equal;
  return {*code_,
          {.opcode = opcode,
           .type = compares ? Type::boolean : type(),
           .a = index_,
           .b = other.index_}};
}

Expression Expression::select(Expression if_true, Expression if_false) const {
  return {*code_,
          {.opcode = Opcode::select,
           .type = if_true.type(),
           .a = index_,
           .b = if_true.index_,
           .c = if_false.index_}};
}

Expression Expression::row_mean() const {
  int64_t count = 1;
  for (size_t d = 0; d < code_->sizes.size(); ++d) count *= code_->reduced[d] ? code_->sizes[d] : 1;
  return row_sum() / number(static_cast<double>(count));
}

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
    const graph::ValueIds outputs = node.outputs();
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
