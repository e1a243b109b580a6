#include "headrace/compile/decompose.h"

#include <utility>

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

}  // namespace

void decompose(graph::Graph& graph) {
  graph.rebuild([&](Node node) {
    if (!split_bias(graph, node)) graph.add_node(std::move(node));
  });
}

}  // namespace headrace::compile
