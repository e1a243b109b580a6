#include "headrace/graph/reductions.h"

#include <algorithm>
#include <set>

#include "headrace/graph/traits.h"

namespace headrace::graph {
namespace {

struct Scaling {
  ValueId value;
  std::optional<double> factor;
};

// The scalar of which the node's result is a constant multiple, if there is one.
std::optional<Scaling> scaling_of(const Graph& graph, const Node& node) {
  const Ref* operand = node.inputs().size() == 1 ? node.operand(0) : nullptr;
  if (operand == nullptr || operand->value == kBlank || graph.type(operand->value).numel() != 1)
    return {};
  if (!scales(node.op)) return {};
  if (node.arguments.size() == 1) return {{.value = operand->value}};
  return {{.value = operand->value, .factor = factor_of(node.op, node.arguments[1].constant)}};
}

ReductionKind kind_in(const Graph& graph, const Node& node) {
  const ReductionKind kind = kind_of(node.op);
  const Node* before =
      kind == ReductionKind::sum ? graph.producer(node.operand(0)->value) : nullptr;
  return before != nullptr && may_average(before->op) ? ReductionKind::unknown : kind;
}

bool has_fixed_term(const Graph& graph, ValueId scalar) {
  std::set<ValueId> terms{scalar};
  while (!terms.empty()) {
    const ValueId term = terms.extract(*terms.rbegin()).value();
    const Value& value = graph.values[term];
    if (value.depends_on_weights && !value.depends_on_batch) return true;
    const Node* node = graph.producer(term);
    if (node == nullptr || value.type.numel() != 1) continue;
    if (is_one_of(node->op, {"add", "add_", "sub", "sub_"}) || scaling_of(graph, *node)) {
      for (const ValueId input : node->inputs()) terms.insert(input);
    }
  }
  return false;
}

Ref record_count(const LossCall<Ref>& loss, Memory& memory) {
  LossCall<at::Tensor> call{.target = memory.make(*loss.target), .ignore_index = loss.ignore_index};
  if (loss.class_weights) call.class_weights = memory.make(*loss.class_weights);
  return memory.read(count_targets(call));
}

// A mean written out, such as (loss * mask).sum() / mask.sum().
bool is_ratio_over_batch(const Graph& graph, const Node& node) {
  const Ref* divisor = is_one_of(node.op, {"div", "div_"}) ? node.operand(1) : nullptr;
  return divisor != nullptr && divisor->type.dim() == 0 &&
         graph.values[divisor->value].depends_on_batch &&
         graph.type(node.outputs()[0]).numel() == 1;
}

std::vector<Ref> record_mixed_counts(ValueId scalar, Recorder& recorder) {
  const Graph& graph = recorder.graph();
  const std::vector<bool> feeds_scalar = graph.ancestors({&scalar, 1});
  std::vector<Ref> counts;
  for (const Node& node : graph.nodes) {
    if (is_ratio_over_batch(graph, node) && feeds_scalar[node.outputs()[0]]) {
      counts.push_back(*node.operand(1));
    }
  }
  for (const auto& [value, loss] : recorder.losses()) {
    if (loss.target && feeds_scalar[value]) counts.push_back(record_count(loss, recorder.memory()));
  }
  return counts;
}

}  // namespace

Reduced find_reduction(ValueId scalar, Recorder& recorder) {
  const Graph& graph = recorder.graph();
  Reduced reduced{.has_fixed_term = has_fixed_term(graph, scalar)};
  ValueId value = scalar;
  while (!recorder.losses().contains(value) && graph.producer(value) != nullptr) {
    const std::optional<Scaling> scaling = scaling_of(graph, *graph.producer(value));
    if (!scaling) break;
    value = scaling->value;
    if (scaling->factor) reduced.scale = reduced.scale.value_or(1) * *scaling->factor;
  }
  if (const Node* node = graph.producer(value); node != nullptr && !node->inputs().empty()) {
    reduced.kind = kind_in(graph, *node);
    reduced.elements = node->operand(0) != nullptr ? node->operand(0)->type.numel() : 0;
  }
  if (const auto loss = recorder.losses().find(value); loss != recorder.losses().end()) {
    reduced.kind = loss->second.kind;
    reduced.is_declared = true;
    if (loss->second.target) reduced.count = record_count(loss->second, recorder.memory());
  }
  if (!reduced.count) reduced.mixed_counts = record_mixed_counts(scalar, recorder);
  return reduced;
}

}  // namespace headrace::graph
