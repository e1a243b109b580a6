// Clean-up after capture, which frees each weight's gradient to be computed where and when it
// suits.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::graph {

constexpr bool is_half_precision(c10::ScalarType dtype) {
  return dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

void clean_up(Capture& capture);

/// Turns a `cat` or a `stack` of consecutive slices of one tensor into a copy of it. Code that
/// handles each row on its own and then joins them leaves such nodes.
void merge_slices(Graph& graph);

/// Leaves out what flows back from the outputs that are `unused`. Zeros in their place would give
/// a gradient to weights that autograd leaves alone, and NaN wherever they met an infinity.
void drop_cotangents(Capture& capture, const std::vector<bool>& unused);

/// For each node, whether the outputs, gradients, updates, kept values or an effect need it.
std::vector<bool> live_nodes(const Capture& capture);

}  // namespace headrace::graph
