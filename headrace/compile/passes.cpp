#include "headrace/compile/passes.h"

#include <algorithm>
#include <utility>

#include "headrace/compile/chunked_loss.h"
#include "headrace/compile/cross_entropy.h"
#include "headrace/compile/mixed_precision.h"
#include "headrace/graph/passes.h"

namespace headrace::compile {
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
