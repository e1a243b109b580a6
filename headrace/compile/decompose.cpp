#include "headrace/compile/decompose.h"

#include <array>
#include <utility>

#include "headrace/compile/formulas.h"

namespace headrace::compile {
namespace {

using graph::Argument;
using graph::Node;

Node replacing(const Node& old, const graph::Operator& op, std::vector<Argument> arguments,
               graph::ValueId result) {
  return {.op = op,
          .arguments = std::move(arguments),
          .results = {result},
          .backward = old.backward,
          .position = old.position};
}

// The bias joins the activation or residual that follows. Half precision would round twice.
bool split_bias(graph::Graph& graph, const Node& node) {
  if (node.name() != "aten::addmm" || !node.op.schema().overload_name().empty()) return false;
  const graph::TensorType type = graph.type(node.results[0]);
  const auto is_one = [&](size_t i) { return node.arguments[i].constant.toScalar().equal(1); };
  if (!type.device.is_cpu() || (type.dtype != c10::kFloat && type.dtype != c10::kDouble) ||
      !is_one(3) || !is_one(4)) {
    return false;
  }
  const graph::ValueId product = graph.add_value(type);
  graph.add_node(replacing(node, graph::find_operator("aten::mm"),
                           {node.arguments[1], node.arguments[2]}, product));
  graph.add_node(replacing(node, graph::find_operator("aten::add", "Tensor"),
                           {Argument::of(graph.ref(product)), node.arguments[0], {.constant = 1}},
                           node.results[0]));
  return true;
}

// The input's gradient is made of sums over each group, and the others of sums over each channel.
bool split_group_norm_gradients(graph::Graph& graph, const Node& node) {
  if (node.name() != "aten::native_group_norm_backward" || node.results[0] == graph::kBlank ||
      node.outputs().size() == 1) {
    return false;
  }
  std::array parts{node, node};
  parts[0].results = {node.results[0], graph::kBlank, graph::kBlank};
  parts[1].results[0] = graph::kBlank;
  for (Node& part : parts) {
    c10::List<bool> wanted;
    for (const graph::ValueId result : part.results) wanted.push_back(result != graph::kBlank);
    part.arguments.back().constant = wanted;
  }
  if (!formula_of(graph, parts[0]) || !formula_of(graph, parts[1])) return false;
  for (Node& part : parts) graph.add_node(std::move(part));
  return true;
}

// Only the draw is left to ATen. On the CPU its own dropout makes the same one.
bool split_dropout(graph::Graph& graph, const Node& node) {
  if (node.name() != "aten::native_dropout" || node.outputs().size() != 2) return false;
  const graph::ValueId mask = node.results[1];
  const graph::TensorType type = graph.type(node.results[0]);
  const double kept = 1 - node.arguments[1].constant.toDouble();
  if (!type.device.is_cpu() || !c10::isFloatingType(type.dtype) || kept == 0 ||
      !node.arguments[2].constant.toOptional<bool>().value_or(true)) {
    return false;
  }
  const Argument target{
      .constant = graph::placeholder(), .refs = {{.type = graph.type(mask)}}, .updates = {mask}};
  Node draw = replacing(node, graph::find_operator("aten::bernoulli_", "float"),
                        {target, {.constant = kept}, {}}, graph::kBlank);
  draw.random = node.random;
  graph.add_node(std::move(draw));
  const graph::ValueId masked = graph.add_value(type);
  graph.add_node(replacing(node, graph::find_operator("aten::mul", "Tensor"),
                           {node.arguments[0], Argument::of(graph.ref(mask))}, masked));
  graph.add_node(replacing(node, graph::find_operator("aten::mul", "Scalar"),
                           {Argument::of(graph.ref(masked)), {.constant = 1 / kept}},
                           node.results[0]));
  return true;
}

}  // namespace

void decompose(graph::Graph& graph) {
  graph.rebuild([&](Node node) {
    for (const auto split : {split_bias, split_group_norm_gradients, split_dropout}) {
      if (split(graph, node)) return;
    }
    graph.add_node(std::move(node));
  });
}

}  // namespace headrace::compile
