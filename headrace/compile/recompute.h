// Rewrites a graph so that a pass computes again what the min-cut does not keep for it. What runs
// twice becomes two nodes, so later passes need know nothing of it.
#pragma once

#include <set>
#include <vector>

#include "headrace/compile/min_cut.h"
#include "headrace/graph/capture.h"

namespace headrace::compile {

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
               const std::set<graph::ValueId>& results, const Recomputation& recomputation);

}  // namespace headrace::compile
