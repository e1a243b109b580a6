#include "headrace/graph/numbers.h"

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <string>

#include "headrace/graph/traits.h"

namespace headrace::graph {

std::optional<double> number_of(const Graph& graph, const Node& node) {
  if (node.arguments.size() <= kNumberArgument) return std::nullopt;
  const c10::IValue& number = node.arguments[kNumberArgument].constant;
  const bool is_wrapped = number.isTensor() && number.toTensor().defined() &&
                          dispatch::is_wrapped_number(number.toTensor());
  if (!is_wrapped && !number.isDouble() && !number.isInt()) return std::nullopt;
  const std::string& overload = node.op.schema().overload_name();
  if ((overload != "Tensor" && overload != "Scalar") || node.operand(0) == nullptr ||
      !is_one_of(node.op, {"add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "div", "div_"})) {
    return std::nullopt;
  }
  // With these, an integer gives what the same number in floating point does.
  const c10::ScalarType dtype = node.operand(0)->type.dtype;
  if (!c10::isFloatingType(dtype) || graph.type(node.outputs().at(0)).dtype != dtype)
    return std::nullopt;
  if (!is_wrapped) return number.toScalar().toDouble();
  const at::Tensor& tensor = number.toTensor();
  if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() != c10::kLong) return std::nullopt;
  return static_cast<double>(*tensor.const_data_ptr<int64_t>());
}

std::vector<double> numbers_of(const Graph& graph) {
  std::vector<double> numbers;
  for (const Node& node : graph.nodes) {
    if (const std::optional<double> number = number_of(graph, node)) numbers.push_back(*number);
  }
  return numbers;
}

void make_numbers_inputs(Capture& capture, const std::vector<bool>& varies) {
  Graph& graph = capture.graph;
  auto index = static_cast<size_t>(
      std::ranges::count(capture.sources, Source::Kind::constant, &Source::kind));
  auto next = varies.begin();
  for (Node& node : graph.nodes) {
    if (!number_of(graph, node) || !*next++) continue;
    const ValueId value = graph.add_value({.dtype = c10::kDouble, .is_number = true});
    capture.sources.push_back({.kind = Source::Kind::constant,
                               .index = index++,
                               .value = value,
                               .name = "number",
                               .is_temporary = true});
    node.op = find_operator(std::string(node.name()).c_str(), "Tensor");
    node.arguments[kNumberArgument] = Argument::of(graph.ref(value));
  }
}

at::Tensor number_tensor(double number) {
  const dispatch::Bypass bypass;
  return at::native::wrapped_scalar_tensor(number);
}

}  // namespace headrace::graph
