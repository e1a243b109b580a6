// Splits a captured graph into stages, and each stage into its F, I and W.
#pragma once

#include <array>
#include <vector>

#include "headrace/compile/recompute.h"
#include "headrace/graph/cut.h"

namespace headrace::compile {

using graph::NodeId;
using graph::ValueId;

/// The values that one message carries, to or from the same pass of another stage.
struct Edge {
  int stage = 0;
  std::vector<ValueId> values;
};

/// One pass of one stage. It may also read what the stage's earlier passes computed.
struct Section {
  std::vector<size_t> sources;  // those that no earlier pass of the stage reads
  std::vector<Edge> receives;
  std::vector<NodeId> nodes;
  std::vector<graph::Term> terms;
  std::vector<Edge> sends;
  std::vector<ValueId> results;  // for the caller
  /// What the stage holds for its later passes once this one is done, but for weights, buffers and
  /// constants: the bytes that F saves, and those that I keeps for W.
  int64_t held_bytes = 0;
};

/// F, I and W. Messages of F go to later stages and those of I to earlier ones. W has none.
using Sections = std::array<Section, 3>;

/// Leaves out the nodes that nothing needs, and those that continue a chained update, which must
/// see the micro-batches in order. The caller computes those from the results.
std::vector<Sections> partition(const graph::Capture& capture, const graph::Cut& cut);

/// The same, where a min-cut decides what F saves and what I keeps for W. It adds to the graph the
/// nodes that compute the rest again.
std::vector<Sections> partition_with_min_cut(graph::Capture& capture, const graph::Cut& cut);

/// Rewrites the graph of a capture that runs whole, with one backward pass, as the min-cut decides.
void recompute_in_backward(graph::Capture& capture, const Recomputation& recomputation);

}  // namespace headrace::compile
