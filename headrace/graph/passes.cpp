#include "headrace/graph/passes.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <utility>

namespace headrace::graph {
namespace {

// The node that adds two tensors of the ref's own shape and dtype to give it, if one does.
const Node* sum_behind(const Graph& graph, const Ref& ref) {
  const Node* node = graph.producer(ref.value);
  if (node == nullptr || !node->backward || ref.type != graph.type(ref.value)) return nullptr;
  const bool in_place = node->name() == "aten::add_" && node->operand(0)->type == ref.type;
  if ((node->name() != "aten::add" && !in_place) || node->arguments.size() != 3) return nullptr;
  const auto is_addend = [&](const Ref* operand) {
    return operand != nullptr && operand->type.sizes == ref.type.sizes &&
           operand->type.dtype == ref.type.dtype;
  };
  const bool unscaled = node->arguments[2].constant.toScalar().equal(1);
  return unscaled && is_addend(node->operand(0)) && is_addend(node->operand(1)) ? node : nullptr;
}

// The same elements before a cast that is exact, or that only rounds them to their weight's dtype.
std::optional<Ref> before_cast(const Graph& graph, const Ref& ref, c10::ScalarType weight) {
  const Node* node = graph.producer(ref.value);
  if (node == nullptr || !node->backward || node->name() != "aten::_to_copy") return std::nullopt;
  const Ref& from = *node->operand(0);
  TensorType cast = graph.type(ref.value).at_offset(from.type.offset);
  const c10::ScalarType to = std::exchange(cast.dtype, from.type.dtype);
  const bool widens = is_half_precision(from.type.dtype) && to == c10::kFloat;
  const bool narrows = from.type.dtype == c10::kFloat && is_half_precision(to) && to == weight;
  if (cast != from.type || ref.type.dtype != to || !(widens || narrows)) return std::nullopt;
  Ref before{from.value, ref.type.at_offset(ref.type.offset + from.type.offset)};
  before.type.dtype = from.type.dtype;
  return before;
}

// A tied weight's terms then stay in their own stages, and meet once per step. Their accumulators
// make the casts.
void split_gradient_sums(Capture& capture) {
  std::vector<Term>& terms = capture.gradients;
  const size_t most =
      terms.size() + capture.graph.nodes.size();  // a sum of shared sums can explode
  for (size_t i = 0; i < terms.size(); ++i) {
    const c10::ScalarType weight = capture.graph.type(capture.sources[terms[i].source].value).dtype;
    while (terms.size() < most) {
      if (const Node* sum = sum_behind(capture.graph, terms[i].ref)) {
        terms[i].ref = *sum->operand(0);
        terms.push_back({.source = terms[i].source, .ref = *sum->operand(1)});
      } else if (std::optional<Ref> before = before_cast(capture.graph, terms[i].ref, weight)) {
        terms[i].ref = std::move(*before);
      } else {
        break;
      }
    }
  }
}

// One operator gives a convolution's input and weight gradients, which belong to I and to W.
void split_convolution_gradients(Graph& graph) {
  graph.rebuild([&](Node&& node) {
    if (node.name() == "aten::convolution_backward" && node.results[0] != kBlank &&
        node.results[1] != kBlank) {
      Node input = node;
      input.arguments.back().constant = c10::List<bool>({true, false, false});
      input.results = {node.results[0], kBlank, kBlank};
      graph.add_node(std::move(input));
      node.arguments.back().constant = c10::List<bool>({false, true, node.results[2] != kBlank});
      node.results[0] = kBlank;
    }
    graph.add_node(std::move(node));
  });
}

// The one view that has all the operands of a `cat` or a `stack` in their places.
std::optional<Ref> joined_view(const Graph& graph, const Node& node) {
  const bool stacks = node.name() == "aten::stack";
  if ((!stacks && node.name() != "aten::cat") || node.op.schema().is_mutable()) return std::nullopt;
  const Refs& slices = node.arguments[0].refs;
  const TensorType& result = graph.type(node.results[0]);
  if (slices.size() < 2 || result.numel() == 0) return std::nullopt;
  const int64_t dim = c10::maybe_wrap_dim(node.arguments[1].constant.toInt(), result.dim());
  Ref joined = slices[0];
  if (joined.type.dim() + (stacks ? 1 : 0) != result.dim()) return std::nullopt;
  if (stacks) joined.type.strides.insert(joined.type.strides.begin() + dim, 0);
  if (stacks || joined.type.sizes[dim] == 1)
    joined.type.strides[dim] = slices[1].type.offset - joined.type.offset;
  joined.type.sizes = result.sizes;
  int64_t offset = joined.type.offset;
  for (const Ref& slice : slices) {
    TensorType expected = joined.type.at_offset(offset);
    TensorType actual = slice.type;
    if (stacks) {
      actual.sizes.insert(actual.sizes.begin() + dim, 1);
      actual.strides.insert(actual.strides.begin() + dim, 0);
    }
    if (slice.value != joined.value || actual.dim() != result.dim()) return std::nullopt;
    expected.sizes[dim] = actual.sizes[dim];
    for (int64_t d = 0; d < result.dim(); ++d) {
      if (actual.sizes[d] == 1) actual.strides[d] = expected.strides[d];
    }
    if (actual != expected) return std::nullopt;
    offset += actual.sizes[dim] * joined.type.strides[dim];
  }
  return joined.type.strides[dim] > 0 ? std::optional(joined) : std::nullopt;
}

}  // namespace

void merge_slices(Graph& graph) {
  for (Node& node : graph.nodes) {
    std::optional<Ref> joined = joined_view(graph, node);
    if (!joined) continue;
    const ValueId result = std::exchange(node.results[0], kBlank);
    node.op = find_operator("aten::copy_");
    node.arguments = {
        {.constant = placeholder(), .refs = {{.type = graph.type(result)}}, .updates = {result}},
        Argument::of(std::move(*joined)),
        {.constant = false}};
  }
}

void clean_up(Capture& capture) {
  split_gradient_sums(capture);
  split_convolution_gradients(capture.graph);
}

void drop_cotangents(Capture& capture, const std::vector<bool>& unused) {
  Graph& graph = capture.graph;
  std::vector<ValueId> dropped;
  std::vector<ValueId> kept;
  for (const Source& source : capture.sources) {
    if (source.kind != Source::Kind::cotangent) continue;
    (unused[source.index] ? dropped : kept).push_back(source.value);
  }
  const std::vector<bool> from_dropped = graph.descendants(dropped);
  const std::vector<bool> from_kept = graph.descendants(kept);
  const auto is_zero = [&](ValueId value) { return from_dropped[value] && !from_kept[value]; };
  std::erase_if(capture.gradients, [&](const Term& term) { return is_zero(term.ref.value); });
  graph.rebuild([&](Node&& node) {
    const ValueIds outputs = node.outputs();
    if (node.has_effect || std::ranges::none_of(outputs, is_zero)) {
      graph.add_node(std::move(node));
      return;
    }
    for (const ValueId output : outputs) {
      const Argument target{
          .constant = placeholder(), .refs = {{.type = graph.type(output)}}, .updates = {output}};
      graph.add_node({.op = find_operator("aten::zero_"),
                      .arguments = {target},
                      .results = {kBlank},
                      .backward = true,
                      .position = node.position});
    }
  });
}

std::vector<bool> live_nodes(const Capture& capture) {
  const Graph& graph = capture.graph;
  std::vector<ValueId> roots = capture.kept;
  for (const Output& output : capture.outputs) roots.push_back(output.ref.value);
  for (const Term& term : capture.gradients) roots.push_back(term.ref.value);
  for (const Update& update : capture.updates) roots.push_back(update.ref.value);
  for (const Node& node : graph.nodes) {
    if (node.has_effect) std::ranges::copy(node.inputs(), std::back_inserter(roots));
  }
  const std::vector<bool> needed = graph.ancestors(roots);
  std::vector<bool> live;
  live.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    live.push_back(node.has_effect || std::ranges::any_of(node.outputs(), [&](ValueId value) {
                     return needed[value];
                   }));
  }
  return live;
}

}  // namespace headrace::graph
