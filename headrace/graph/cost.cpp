#include "headrace/graph/cost.h"

#include <algorithm>
#include <array>

namespace headrace::graph {
namespace {

constexpr double kCallSeconds = 1e-6;
constexpr double kMultiplyAddsPerSecond = 30e9;

double elements(const TensorType& type) { return static_cast<double>(type.numel()); }

double product(const Graph& /*graph*/, const Node& node) {
  const size_t first = node.name().find("add") != std::string_view::npos ? 1 : 0;
  return elements(node.operand(first)->type) *
         static_cast<double>(node.operand(first + 1)->type.sizes.back());
}

// Each weight meets each position of the output, or of the input if transposed.
double convolution(const Graph& graph, const Node& node) {
  const bool backward = node.name().ends_with("backward");
  const TensorType& weight = node.operand_named("weight").type;
  const TensorType& output = backward ? node.operand(0)->type : graph.type(node.output());
  const bool transposed = node.argument("transposed")->constant.toBool();
  const double positions = elements(transposed ? node.operand_named("input").type : output);
  return positions * elements(weight) / static_cast<double>(std::max<int64_t>(weight.sizes[0], 1));
}

// Two products forward and five backward.
double attention(const Graph& /*graph*/, const Node& node) {
  const TensorType& key = node.operand_named("key").type;
  return elements(node.operand_named("query").type) *
         static_cast<double>(key.sizes[key.dim() - 2]) *
         (node.name().ends_with("backward") ? 5 : 2);
}

// With the experts it is another operator, which has its operands in one list.
double grouped_matmul(const Graph& graph, const Node& node) {
  std::vector<const TensorType*> types;
  for (const Argument& argument : node.arguments) {
    for (const Ref& ref : argument.refs) types.push_back(&ref.type);
  }
  const bool is_grouped =
      types.size() > 1 && (types[1]->dim() == 3 || graph.type(node.results[0]).dim() == 3);
  return is_grouped ? elements(*types[0]) * static_cast<double>(types[1]->sizes.back()) : 0;
}

double bytes_in(const TensorType& type) {
  return static_cast<double>(std::min(type.numel() * type.item_bytes(), type.extent_bytes()));
}

}  // namespace

double multiply_adds(const Graph& graph, const Node& node) {
  constexpr std::array<std::string_view, 4> kProducts{"aten::mm", "aten::addmm", "aten::bmm",
                                                      "aten::baddbmm"};
  const std::string_view name = node.name();
  if (std::ranges::find(kProducts, name) != kProducts.end()) return product(graph, node);
  if (name == "aten::convolution" || name == "aten::convolution_backward") {
    return convolution(graph, node);
  }
  if (name == "aten::_grouped_mm" || name == "headrace_experts::run")
    return grouped_matmul(graph, node);
  return name.starts_with("aten::_scaled_dot_product") ? attention(graph, node) : 0;
}

double bytes_moved(const Graph& graph, const Node& node) {
  double written = 0;
  for (const ValueId output : node.outputs()) written += bytes_in(graph.type(output));
  double read = 0;
  for (const Argument& argument : node.arguments) {
    for (const Ref& ref : argument.refs) read += bytes_in(ref.type);
  }
  if (node.name() == "aten::embedding") read = written;  // only some rows of its table
  if (node.name() == "aten::embedding_dense_backward") written = read;
  return read + written;
}

double cost_of(const Graph& graph, const Node& node) {
  return kCallSeconds + (bytes_moved(graph, node) / kBytesPerSecond) +
         (multiply_adds(graph, node) / kMultiplyAddsPerSecond);
}

double transfer_cost(const TensorType& type) { return bytes_in(type) / kBytesPerSecond; }

}  // namespace headrace::graph
