#include "headrace/compile/pointwise.h"

#include <algorithm>
#include <set>

#include "headrace/compile/formulas.h"

namespace headrace::compile {
namespace {

using codegen::Type;

std::optional<Type> kernel_type(const graph::TensorType& type) {
  if (!type.device.is_cpu() || type.negative) return std::nullopt;
  if (type.dtype == c10::kFloat) return Type::f32;
  if (type.dtype == c10::kDouble) return Type::f64;
  return type.dtype == c10::kBool ? std::optional(Type::boolean) : std::nullopt;
}

bool is_complex_number(const c10::IValue& value) {
  return value.isComplexDouble() ||
         (value.isTensor() && value.toTensor().defined() && value.toTensor().is_complex());
}

// The tensor that it makes or, in place, overwrites whole.
std::optional<graph::Ref> output_of(const graph::Graph& graph, const graph::Node& node) {
  const std::vector<graph::ValueId> outputs = node.outputs();
  if (outputs.size() != 1) return std::nullopt;
  graph::Ref output = graph.ref(outputs[0]);
  const graph::TensorType& whole = graph.type(outputs[0]);
  if (node.op.schema().is_mutable()) {
    if (node.arguments[0].updates.empty()) return std::nullopt;
    output.type = node.operand(0)->type;
  }
  const bool fits = output.type.covers(whole) && output.type.dtype == whole.dtype &&
                    output.type.numel() > 0 && kernel_type(output.type);
  return fits ? std::optional(output) : std::nullopt;
}

// Mixed precisions are left to ATen and its rules of promotion, unless the operator only converts.
std::optional<Type> computing_type(const graph::Node& node, std::string_view name, Type result) {
  std::set<Type> types{result};
  for (const graph::Argument& argument : node.arguments) {
    if (is_complex_number(argument.constant)) return std::nullopt;
    for (const graph::Ref& ref : argument.refs) {
      const std::optional<Type> type = kernel_type(ref.type);
      if (!type) return std::nullopt;
      types.insert(*type);
    }
  }
  if (name == "_to_copy" || name == "copy" || name.starts_with("logical_")) return result;
  types.erase(Type::boolean);
  return types.size() == 1 ? std::optional(*types.begin()) : std::nullopt;
}

}  // namespace

Expression Operands::raw(size_t index) const {
  const graph::Ref* ref = node_.operand(index);
  if (ref == nullptr) return Expression::scalar(code_, number(index).value(), type_);
  return Expression::load(code_, *ref, kernel_type(ref->type).value());
}

std::optional<double> Operands::number(size_t index) const {
  const graph::Argument& argument = node_.arguments.at(index);
  const c10::IValue& value = argument.constant;
  if (value.isScalar()) return value.toScalar().toDouble();
  if (!value.isTensor() || !argument.refs.empty() || !has(index)) return std::nullopt;
  return value.toTensor().item<double>();
}

std::string_view Operands::text(size_t index) const {
  const c10::IValue& value = node_.arguments.at(index).constant;
  return value.isString() ? value.toStringView() : "";
}

bool Operands::has(size_t index) const {
  if (index >= node_.arguments.size()) return false;
  const c10::IValue& value = node_.arguments[index].constant;
  return value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

std::optional<Pointwise> lower_pointwise(const graph::Graph& graph, const graph::Node& node) {
  std::string_view name = node.name();
  if (!name.starts_with("aten::")) return std::nullopt;
  name.remove_prefix(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  const Formula formula = find_formula(name);
  const std::optional<graph::Ref> output =
      formula != nullptr ? output_of(graph, node) : std::nullopt;
  if (!output) return std::nullopt;
  const Type result_type = kernel_type(output->type).value();
  const std::optional<Type> type = computing_type(node, name, result_type);
  if (!type) return std::nullopt;
  Pointwise code{.output = *output};
  const std::optional<Expression> result = formula(Operands(node, code, *type));
  if (!result) return std::nullopt;
  code.result = result->to(result_type).index();
  return code;
}

}  // namespace headrace::compile
