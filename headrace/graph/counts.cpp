#include "headrace/graph/counts.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <array>

namespace headrace::graph {
namespace {

// The scalar of which `value` is a constant multiple, if there is one.
std::optional<ValueId> unscaled(const Graph& graph, ValueId value) {
  constexpr std::array<std::string_view, 9> kScalings{
      "aten::mul", "aten::mul_",  "aten::div",      "aten::div_", "aten::neg",
      "aten::sum", "aten::clone", "aten::_to_copy", "aten::mean"};
  const Node* node = graph.producer(value);
  if (node == nullptr || std::ranges::find(kScalings, node->name()) == kScalings.end()) return {};
  const Ref* operand = node->operand(0);
  if (operand == nullptr || node->inputs().size() != 1 || graph.type(operand->value).numel() != 1) {
    return {};
  }
  return operand->value;
}

Ref record_count(const CrossEntropy& loss, Memory& memory) {
  const at::Tensor target = memory.make(loss.target);
  const at::Tensor counted = target.ne(loss.ignore_index);
  if (!loss.class_weights) return memory.read(counted.sum());
  const at::Tensor weights = memory.make(*loss.class_weights);
  return memory.read(weights.take(target.mul(counted).to(c10::kLong)).mul(counted).sum());
}

// A mean written out, such as (loss * mask).sum() / mask.sum().
bool is_ratio_over_batch(const Graph& graph, const Node& node) {
  if (node.name() != "aten::div" && node.name() != "aten::div_") return false;
  const Ref* divisor = node.operand(1);
  return divisor != nullptr && divisor->type.dim() == 0 &&
         graph.values[divisor->value].depends_on_batch &&
         graph.type(node.outputs()[0]).numel() == 1;
}

std::optional<bool> sums(const Node* node) {
  const Argument* reduction = node != nullptr ? node->argument("reduction") : nullptr;
  if (reduction == nullptr || !reduction->constant.isInt()) return {};
  const int64_t kind = reduction->constant.toInt();
  return kind == at::Reduction::None ? std::nullopt : std::optional(kind == at::Reduction::Sum);
}

}  // namespace

void find_counts(Output& output, Recorder& recorder) {
  const Graph& graph = recorder.graph();
  const auto& losses = recorder.cross_entropies();
  output.is_sum = sums(graph.producer(output.ref.value));
  for (std::optional value = output.ref.value; value; value = unscaled(graph, *value)) {
    if (const auto loss = losses.find(*value); loss != losses.end()) {
      output.count = record_count(loss->second, recorder.memory());
      return;
    }
  }
  const std::vector<bool> feeds_output = graph.ancestors({&output.ref.value, 1});
  for (const Node& node : graph.nodes) {
    if (is_ratio_over_batch(graph, node) && feeds_output[node.outputs()[0]]) {
      output.mixed_counts.push_back(*node.operand(1));
    }
  }
  for (const auto& [value, loss] : losses) {
    if (feeds_output[value]) output.mixed_counts.push_back(record_count(loss, recorder.memory()));
  }
}

}  // namespace headrace::graph
