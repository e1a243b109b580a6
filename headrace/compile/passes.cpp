#include "headrace/compile/passes.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "headrace/compile/chunked_loss.h"
#include "headrace/compile/cross_entropy.h"
#include "headrace/compile/formulas.h"
#include "headrace/compile/partition.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

bool casts_weight(const graph::Capture& capture, const graph::Node& node) {
  if (node.name() != "aten::_to_copy") return false;
  const graph::Ref& weight = *node.operand(0);
  const graph::TensorType& cast = capture.graph.type(node.results[0]);
  return capture.graph.producer(weight.value) == nullptr &&
         outlives_call(capture.source_of(weight.value)) && weight.type.dtype == c10::kFloat &&
         graph::is_half_precision(cast.dtype) && cast.device == weight.type.device;
}

}  // namespace

void share_casts(graph::Graph& graph, bool of_weights) {
  std::multimap<graph::ValueId, const graph::Node*> casts;  // by what they read
  std::map<graph::ValueId, graph::ValueId> firsts;
  for (graph::Node& node : graph.nodes) {
    node.rename(firsts);
    if (node.name() != "aten::_to_copy" ||
        !(of_weights || graph.values[node.results[0]].depends_on_batch))
      continue;
    const graph::Ref& from = *node.operand(0);
    const auto [begin, end] = casts.equal_range(from.value);
    const auto same = std::find_if(begin, end, [&](const auto& entry) {
      const graph::Node& other = *entry.second;
      return other.backward == node.backward && other.operand(0)->type == from.type &&
             graph.type(other.results[0]) == graph.type(node.results[0]);
    });
    if (same == end) {
      casts.emplace(from.value, &node);
    } else {
      firsts[node.results[0]] = same->second->results[0];
    }
  }
}

void mark_weight_casts(graph::Capture& capture) {
  graph::Graph& graph = capture.graph;
  for (const graph::Node& reader : graph.nodes) {
    for (const graph::ValueId input : reader.inputs()) {
      const graph::Node* node = graph.producer(input);
      if (node != nullptr && casts_weight(capture, *node) && !formula_of(graph, reader))
        graph.values[input].is_weight_cast = true;
    }
  }
}

void widen_gradients(graph::Capture& capture) {
  graph::Graph& graph = capture.graph;
  const std::vector<bool> live = graph::live_nodes(capture);
  std::set<graph::ValueId> read(capture.kept.begin(), capture.kept.end());
  for (const graph::Output& output : capture.outputs) read.insert(output.ref.value);
  for (size_t id = 0; id < live.size(); ++id) {
    if (!live[id]) continue;
    for (const graph::ValueId input : graph.nodes[id].inputs()) read.insert(input);
  }
  for (const graph::Update& update : capture.updates) read.insert(update.ref.value);
  for (const graph::Term& term : capture.gradients) {
    if (term.ref.type.dtype != graph.type(term.ref.value).dtype) read.insert(term.ref.value);
  }
  for (graph::Term& term : capture.gradients) {
    graph::Value& value = graph.values[term.ref.value];
    if (value.producer == graph::kNoNode || read.contains(term.ref.value) ||
        !graph::is_half_precision(term.ref.type.dtype))
      continue;
    graph::Node& node = graph.nodes[value.producer];
    const bool is_affine = node.results[0] != term.ref.value &&
                           graph::is_one_of(node.op, {"native_layer_norm_backward"});
    if (!node.backward || node.op.schema().is_mutable() ||
        !(is_affine || graph::is_one_of(node.op, {"embedding_dense_backward", "mm", "sum"})))
      continue;
    value.type.dtype = term.ref.type.dtype = c10::kFloat;
    if (node.name() == "aten::sum") node.arguments.back().constant = c10::kFloat;
  }
}

namespace {

void optimize_losses(graph::Capture& capture, graph::Goal goal) {
  split_cross_entropies(capture.graph);
  chunk_losses(capture, goal);
  if (std::ranges::count(capture.graph.nodes, "aten::nll_loss2d_forward", &graph::Node::name) == 0)
    return;
  graph::Capture trial = capture;
  split_cross_entropies(trial.graph, /*any_layout=*/true);
  if (chunk_losses(trial, goal)) capture = std::move(trial);
}

}  // namespace

void optimize_function(graph::Capture& capture) {
  share_casts(capture.graph, /*of_weights=*/true);
  optimize_losses(capture, graph::Goal::outputs);
}

void optimize_microbatch(graph::Capture& capture, graph::Goal goal) {
  graph::clean_up(capture);
  share_casts(capture.graph, /*of_weights=*/false);
  mark_weight_casts(capture);
  optimize_losses(capture, goal);
  widen_gradients(capture);
}

}  // namespace headrace::compile
