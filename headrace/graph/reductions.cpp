#include "headrace/graph/reductions.h"

#include <unordered_map>

#include "headrace/dispatch/sharded.h"

namespace headrace::graph {
namespace {

Ref record_count(const LossCall<Ref>& loss, Memory& memory) {
  LossCall<at::Tensor> call{.target = memory.make(*loss.target), .ignore_index = loss.ignore_index};
  if (loss.class_weights) call.class_weights = memory.make(*loss.class_weights);
  return memory.read(count_targets(call));
}

using Reductions = std::unordered_map<ValueId, Reduced>;

std::optional<Reduced> follow_node(const Graph& graph, const Node& node, const Reductions& found) {
  if (dispatch::is_move(node.op)) {
    const auto piece = found.find(node.operand(0)->value);
    return piece != found.end() ? std::optional(piece->second) : std::nullopt;
  }
  std::vector<ReducedOperand<Ref>> operands;
  for (const Argument& argument : node.arguments) {
    for (const Ref& ref : argument.refs) {
      if (ref.value == kBlank) continue;
      const Value& value = graph.values[ref.value];
      const auto reduced = found.find(ref.value);
      const Node* before = graph.producer(ref.value);
      operands.push_back({.elements = ref.type.numel(),
                          .reduced = reduced != found.end() ? &reduced->second : nullptr,
                          .is_fixed = value.depends_on_weights && !value.depends_on_batch,
                          .may_hold_means = before != nullptr && may_average(before->op)});
    }
  }
  return follow_reduction<Ref>(
      node.op, operands, node.arguments.size() > 1 ? node.arguments[1].constant : c10::IValue(),
      graph.type(node.outputs()[0]).numel() == 1, [&] { return *node.operand(1); });
}

}  // namespace

Reduced find_reduction(ValueId scalar, Recorder& recorder) {
  const Graph& graph = recorder.graph();
  const std::vector<bool> feeds_scalar = graph.ancestors({&scalar, 1});
  Reductions found;
  for (ValueId value = 0; value < std::ssize(feeds_scalar); ++value) {
    const Node* node = graph.producer(value);  // until a count is recorded
    if (!feeds_scalar[value] || node == nullptr || !graph.values[value].depends_on_batch) continue;
    std::optional<Reduced> reduced = follow_node(graph, *node, found);
    if (const auto loss = recorder.losses().find(value); loss != recorder.losses().end()) {
      reduced = declared<Ref>(loss->second.kind, reduced);
      if (loss->second.target) reduced->count = record_count(loss->second, recorder.memory());
    }
    if (reduced) found[value] = std::move(*reduced);
  }
  return found[scalar];
}

}  // namespace headrace::graph
