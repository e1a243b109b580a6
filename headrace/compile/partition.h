// Splits a captured graph into stages, and each stage into its F, I and W.
#pragma once

#include <array>
#include <set>
#include <vector>

#include "headrace/compile/min_cut.h"
#include "headrace/graph/capture.h"
#include "headrace/graph/cut.h"

namespace headrace::compile {

// Rewrites a graph so that a pass computes again what the min-cut does not keep for it. What runs
// twice becomes two nodes, so later passes need know nothing of it.

inline constexpr size_t kForward = 0;
inline constexpr size_t kInputGradient = 1;
inline constexpr size_t kWeightGradient = 2;

/// Where a node runs.
struct Place {
  int stage = 0;
  size_t pass = kForward;
  bool is_staged = true;  // or else it runs nowhere, or is the caller's to run
};

/// Whether the source lives on whether or not a pass keeps it, as a weight does.
bool outlives_call(const graph::Source& source);

/// Cuts each stage between the pass `late` and the one before it, and keeps `places` in step with
/// the nodes. `results` are the values that the caller reads. Nodes that nothing reads any more
/// stay in the graph.
void recompute(graph::Capture& capture, std::vector<Place>& places, size_t late,
               const std::set<graph::ValueId>& results,
               c10::function_ref<Recomputation(int stage)> recomputation);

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
/// nodes that compute the rest again. `budgets` are by stage, if there are any. A stage with one
/// below 1 has no W, which would hold all that I computes again.
std::vector<Sections> partition_with_min_cut(graph::Capture& capture, const graph::Cut& cut,
                                             const std::vector<double>& budgets = {});

/// Rewrites the graph of a capture that runs whole, with one backward pass, as the min-cut decides.
void recompute_in_backward(graph::Capture& capture, const Recomputation& recomputation);

}  // namespace headrace::compile
