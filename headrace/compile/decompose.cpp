#include "headrace/compile/decompose.h"

#include <array>
#include <utility>

#include "headrace/compile/backends.h"
#include "headrace/compile/batch_norm.h"
#include "headrace/compile/formulas.h"
#include "headrace/compile/replacement.h"

namespace headrace::compile {
namespace {

using graph::Argument;
using graph::Node;

// The bias joins the activation or residual that follows. Half precision would round twice.
bool split_bias(graph::Graph& graph, const Node& node) {
  if (node.name() != "aten::addmm" || !node.op.schema().overload_name().empty()) return false;
  const graph::TensorType type = graph.type(node.results[0]);
  const auto is_one = [&](size_t i) { return node.arguments[i].constant.toScalar().equal(1); };
  if (!type.device.is_cpu() || (type.dtype != c10::kFloat && type.dtype != c10::kDouble) ||
      !is_one(3) || !is_one(4)) {
    return false;
  }
  Replacement nodes(graph, node);
  const graph::Ref product =
      nodes.call(graph.add_value(type), "aten::mm", "", {node.arguments[1], node.arguments[2]});
  nodes.call(node.results[0], "aten::add", "Tensor",
             {Argument::of(product), node.arguments[0], {.constant = 1}});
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

// Only the draw is left to ATen. `dispatch::run_seeded` makes the same one.
bool split_dropout(graph::Graph& graph, const Node& node) {
  if (node.name() != "aten::native_dropout" || node.outputs().size() != 2) return false;
  const graph::TensorType type = graph.type(node.results[0]);
  const double kept = 1 - node.arguments[1].constant.toDouble();
  if (!c10::isFloatingType(type.dtype) || kept == 0 ||
      !node.arguments[2].constant.toOptional<bool>().value_or(true)) {
    return false;
  }
  Replacement nodes(graph, node);
  const graph::Ref mask =
      nodes.overwrite(node.results[1], "aten::bernoulli_", "float", {{.constant = kept}, {}});
  const graph::Ref masked = nodes.call(graph.add_value(type), "aten::mul", "Tensor",
                                       {node.arguments[0], Argument::of(mask)});
  nodes.call(node.results[0], "aten::mul", "Scalar",
             {Argument::of(masked), {.constant = 1 / kept}});
  return true;
}

// On the CPU, `dropout` draws its mask in the input's dtype. Booleans come out the same, and are
// what the backward pass then keeps.
bool split_mask(graph::Graph& graph, const Node& node) {
  if (node.name() != "aten::bernoulli_" || node.op.schema().overload_name() != "float")
    return false;
  const graph::ValueId result = node.outputs().at(0);
  graph::TensorType type = graph.type(result);
  if (!type.device.is_cpu() || !c10::isFloatingType(type.dtype) || !type.is_dense() ||
      node.operand(0)->type != type) {
    return false;
  }
  type.dtype = c10::kBool;
  Replacement nodes(graph, node);
  nodes.copy(result, nodes.overwrite(graph.add_value(type), "aten::bernoulli_", "float",
                                     {node.arguments[1], node.arguments[2]}));
  return true;
}

}  // namespace

void decompose(graph::Graph& graph) {
  ChannelMoments moments;
  graph.rebuild([&](Node node) {
    const std::vector<graph::ValueId> outputs = node.outputs();
    if (!outputs.empty() && has_kernels(graph.type(outputs[0]).device)) {
      for (const auto split : {split_bias, split_group_norm_gradients, split_dropout, split_mask}) {
        if (split(graph, node)) return;
      }
      if (split_batch_norm(graph, node, moments)) return;
    }
    graph.add_node(std::move(node));
  });
}

}  // namespace headrace::compile
