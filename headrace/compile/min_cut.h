// Chooses what one pass of a stage keeps for the next: the fewest bytes from which that pass can
// compute the rest again.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::compile {

struct Recomputation {
  /// Whether to compute again what must then be written to memory, as a matmul's operand
  /// must. That saves bytes and costs time.
  bool writes_again = true;
  /// Below 1, costlier operators are computed again too, cheapest first, until at most this share
  /// of the bytes is kept, or as few as can be.
  double budget = 1;
  /// If set, under a budget it also keeps checkpoints, so that the late pass never holds all that
  /// it computes again at once, and as a last resort repeats collectives. This is about how many
  /// micro-batches' checkpoints a rank holds.
  int in_flight = 0;
};

/// What the cut must know of a value, beyond the nodes of its two passes.
struct ValueRole {
  bool is_free = false;       // a weight, say, which lives on whether or not it is kept
  bool arrives_late = false;  // the early pass cannot read it
  bool leaves = false;        // a result, or read by another stage
};

/// Two passes of one stage, with their nodes in the graph's order.
struct Boundary {
  std::vector<graph::NodeId> early;
  std::vector<graph::NodeId> late;
};

/// The nodes that run in each pass. Some run in both, and some of the late ones only early.
struct Division : Boundary {
  std::vector<graph::ValueId> kept;
};

/// What holding the value costs.
int64_t bytes_held(const graph::TensorType& type);

/// Random operators, other effects and other operators from outside ATen never run twice.
Division min_cut(const graph::Graph& graph, const Boundary& boundary,
                 const std::vector<ValueRole>& values, const Recomputation& recomputation);

}  // namespace headrace::compile
