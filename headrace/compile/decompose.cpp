#include "headrace/compile/decompose.h"

#include <ATen/OpMathType.h>

#include <array>
#include <utility>

#include "headrace/compile/formulas.h"
#include "headrace/compile/launchers.h"
#include "headrace/compile/replacement.h"

namespace headrace::compile {
namespace {

using graph::Argument;
using graph::Ref;
using graph::TensorType;

// Kernels would leave most of a vector empty in shorter lines.
constexpr int64_t kShortestNormLine = 8;

// Each value is like the input or has one number per channel, in single precision or better.
class BatchNormWriter {
 public:
  BatchNormWriter(graph::Graph& graph, const graph::Node& node, const TensorType& input)
      : graph_(graph), node_(node), nodes_(graph, node), whole_(input.at_offset(0)) {
    whole_.dtype = at::toOpMathType(input.dtype);
    channels_ = TensorType::contiguous({input.sizes[1]}, whole_.dtype, input.device);
  }

  ChannelMoments statistics() {
    ChannelMoments found = moments(read(0));
    give(0, found.mean);
    give(1, found.variance);
    return found;
  }

  // Its arguments: input, weight, bias, running mean and variance, training, momentum, epsilon.
  void forward(const ChannelMoments& latest) {
    const auto [x, mean, variance] = moments_for_forward(latest);
    const Ref scale = scale_from(variance, 7);
    const Ref scaled = times(minus(x, mean), weighted(scale, 1));
    give(0, node_.operand(2) != nullptr ? plus("aten::add", scaled, read(2)) : scaled);
    for (const auto& [result, saved] : {std::pair(1, mean), std::pair(2, scale)}) {
      if (is_set(5)) {
        give(result, saved);
      } else if (node_.results[result] != graph::kBlank) {  // it is empty
        nodes_.overwrite(node_.results[result], "aten::zero_", "", {});
      }
    }
  }

  // Gradient, input, weight, running mean and variance, saved mean and scale, training, epsilon.
  void backward() {
    const Ref gradient = read(0);
    const Ref mean = read(is_set(7) ? 5 : 3);
    const Ref scale = is_set(7) ? read(6) : scale_from(read(4), 8);
    const Ref of_bias = reduce("aten::sum", "dim_IntList", gradient);
    const Ref of_weight =
        times(reduce("aten::sum", "dim_IntList", times(gradient, minus(read(1), mean))), scale);
    give(1, of_weight);
    give(2, of_bias);
    Ref direction = gradient;
    if (is_set(7)) {  // centring again costs less than storing
      const Ref along_input = times(minus(read(1), mean), share(times(of_weight, scale)));
      direction = minus(minus(gradient, share(of_bias)), along_input);
    }
    give(0, times(direction, weighted(scale, 2)));
  }

 private:
  [[nodiscard]] bool is_set(size_t index) const { return node_.arguments[index].constant.toBool(); }

  Ref read(size_t index) {
    const Ref& ref = *node_.operand(index);
    if (ref.type.dtype == whole_.dtype) return ref;
    return nodes_.copy(graph_.add_value(ref.type.dim() > 1 ? whole_ : channels_), ref);
  }

  void give(size_t result, const Ref& value) {
    if (node_.results[result] != graph::kBlank) nodes_.copy(node_.results[result], value);
  }

  Ref combine(const char* name, const Ref& left, Ref right, std::vector<Argument> rest) {
    while (right.type.dim() < left.type.dim() - 1) {
      right.type.sizes.push_back(1);
      right.type.strides.push_back(1);
    }
    rest.insert(rest.begin(), {Argument::of(left), Argument::of(right)});
    const TensorType& type = left.type.dim() > 1 ? whole_ : channels_;
    return nodes_.call(graph_.add_value(type), name, "Tensor", std::move(rest));
  }

  Ref plus(const char* name, const Ref& left, const Ref& right) {
    return combine(name, left, right, {{.constant = 1}});
  }
  Ref minus(const Ref& left, const Ref& right) { return plus("aten::sub", left, right); }
  Ref times(const Ref& left, const Ref& right) { return combine("aten::mul", left, right, {}); }

  Ref per_channel(const char* name, const char* overload, std::vector<Argument> arguments) {
    return nodes_.call(graph_.add_value(channels_), name, overload, std::move(arguments));
  }

  Ref reduce(const char* name, const char* overload, const Ref& value) {
    c10::List<int64_t> dims{0};
    for (int64_t d = 2; d < whole_.dim(); ++d) dims.push_back(d);
    return per_channel(name, overload,
                       {Argument::of(value), {.constant = dims}, {.constant = false}, {}});
  }

  Ref share(const Ref& sum) {
    const int64_t count = whole_.numel() / channels_.numel();
    return per_channel("aten::div", "Scalar", {Argument::of(sum), {.constant = count}});
  }

  ChannelMoments moments(const Ref& x) {
    const Ref mean = reduce("aten::mean", "dim", x);
    const Ref centred = minus(x, mean);
    return {x, mean, reduce("aten::mean", "dim", times(centred, centred))};
  }

  ChannelMoments moments_for_forward(const ChannelMoments& latest) {
    const Ref x = read(0);
    if (!is_set(5)) return {x, read(3), read(4)};
    return x.value == latest.input.value && x.type == latest.input.type ? latest : moments(x);
  }

  Ref scale_from(const Ref& variance, size_t epsilon) {
    const Ref padded = per_channel(
        "aten::add", "Scalar", {Argument::of(variance), node_.arguments[epsilon], {.constant = 1}});
    return per_channel("aten::rsqrt", "", {Argument::of(padded)});
  }

  Ref weighted(const Ref& scale, size_t weight) {
    return node_.operand(weight) != nullptr ? times(scale, read(weight)) : scale;
  }

  graph::Graph& graph_;
  const graph::Node& node_;
  Replacement nodes_;
  TensorType whole_;
  TensorType channels_;
};

// Whether kernels would read the input, and any gradient, in long lines along memory.
bool has_long_lines(const TensorType& input, const TensorType& gradient) {
  const int64_t places = input.numel() / input.sizes[0] / input.sizes[1];
  const bool places_are_inner = input.is_contiguous() && places > 1;
  if (!places_are_inner && input.strides[1] != 1) return false;
  for (int64_t d = 0; d < input.dim(); ++d) {
    if (input.sizes[d] > 1 && input.strides[d] == 1 && gradient.strides[d] > 1) return false;
  }
  return input.is_dense() && (places_are_inner ? places : input.sizes[1]) >= kShortestNormLine;
}

}  // namespace

bool split_batch_norm(graph::Graph& graph, const graph::Node& node, ChannelMoments& latest) {
  const bool is_backward = node.name() == "aten::native_batch_norm_backward";
  const bool is_forward = node.name() == "aten::native_batch_norm";
  if (!is_backward && !is_forward && node.name() != "aten::batch_norm_update_stats") return false;
  const TensorType& input = node.operand(is_backward ? 1 : 0)->type;
  if (node.op.schema().is_mutable() || !input.device.is_cpu() || input.numel() == 0 ||
      !has_long_lines(input, node.operand(0)->type) || formula_of(graph, node)) {
    return false;
  }
  BatchNormWriter writer(graph, node, input);
  if (is_backward) {
    writer.backward();
  } else if (is_forward) {
    writer.forward(latest);
  } else {
    latest = writer.statistics();
  }
  return true;
}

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
  const graph::ValueId result = node.output();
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
    const graph::ValueIds outputs = node.outputs();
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
