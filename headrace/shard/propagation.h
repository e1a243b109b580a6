// Spreads a split of the arguments through a whole batch's graph.
#pragma once

#include <optional>
#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/shard/solver.h"

namespace headrace::shard {

struct Seeds {
  Split rows;                    // of the batch dimension. None leaves everything whole.
  std::vector<Split> arguments;  // of each one's buffer, or none
  /// Those that are split exist only so, since they are computed or are other replicas'.
  std::vector<bool> is_late;
  /// A sum over the rows in the forward pass joins them first, and so does not wait a second time.
  bool joins_sums = false;
};

struct Propagated : RowLayouts {
  /// By node, if each micro-batch runs it on what it has.
  std::vector<std::optional<Solution>> solutions;
  std::vector<bool> is_gradient;  // by value: it flows from a cotangent
  /// By value: it is whole, and micro-batches cannot each compute it.
  std::vector<bool> needs_caller;
  /// By value, the first node that needs all the micro-batches' parts of it.
  std::vector<NodeId> joined_for;
};

/// `live` is by node.
Propagated propagate_rows(const graph::Capture& capture, const std::vector<bool>& live,
                          const Seeds& seeds, Solver& solver);

}  // namespace headrace::shard
