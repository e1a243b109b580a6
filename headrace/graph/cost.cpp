#include "headrace/graph/cost.h"

#include <algorithm>
#include <array>

namespace headrace::graph {
namespace {

constexpr double kCallSeconds = 1e-6;
constexpr double kMultiplyAddsPerSecond = 30e9;
constexpr double kBytesPerSecond = 20e9;

const TensorType& type_of(const Node& node, std::string_view argument) {
  return node.argument(argument)->refs.at(0).type;
}

double elements(const TensorType& type) { return static_cast<double>(type.numel()); }

double product(const Graph& /*graph*/, const Node& node) {
  const size_t first = node.name().find("add") != std::string_view::npos ? 1 : 0;
  return elements(node.operand(first)->type) *
         static_cast<double>(node.operand(first + 1)->type.sizes.back());
}

// Each weight meets each position of the output, or of the input if transposed.
double convolution(const Graph& graph, const Node& node) {
  const bool backward = node.name().ends_with("backward");
  const TensorType& weight = type_of(node, "weight");
  const TensorType& output = backward ? node.operand(0)->type : graph.type(node.outputs().at(0));
  const bool transposed = node.argument("transposed")->constant.toBool();
  const double positions = elements(transposed ? type_of(node, "input") : output);
  return positions * elements(weight) / static_cast<double>(std::max<int64_t>(weight.sizes[0], 1));
}

// Two products forward and five backward.
double attention(const Graph& /*graph*/, const Node& node) {
  const TensorType& key = type_of(node, "key");
  return elements(type_of(node, "query")) * static_cast<double>(key.sizes[key.dim() - 2]) *
         (node.name().ends_with("backward") ? 5 : 2);
}

double multiply_adds(const Graph& graph, const Node& node) {
  constexpr std::array<std::string_view, 4> kProducts{"aten::mm", "aten::addmm", "aten::bmm",
                                                      "aten::baddbmm"};
  const std::string_view name = node.name();
  if (std::ranges::find(kProducts, name) != kProducts.end()) return product(graph, node);
  if (name == "aten::convolution" || name == "aten::convolution_backward") {
    return convolution(graph, node);
  }
  return name.starts_with("aten::_scaled_dot_product") ? attention(graph, node) : 0;
}

}  // namespace

double cost_of(const Graph& graph, const Node& node) {
  double written = 0;
  for (const ValueId output : node.outputs()) written += transfer_cost(graph.type(output));
  double read = 0;
  for (const Argument& argument : node.arguments) {
    for (const Ref& ref : argument.refs) read += transfer_cost(ref.type);
  }
  if (node.name() == "aten::embedding") read = written;  // only some rows of its table
  if (node.name() == "aten::embedding_dense_backward") written = read;
  return kCallSeconds + read + written + (multiply_adds(graph, node) / kMultiplyAddsPerSecond);
}

double transfer_cost(const TensorType& type) {
  return static_cast<double>(std::min(type.numel() * type.item_bytes(), type.extent_bytes())) /
         kBytesPerSecond;
}

}  // namespace headrace::graph
