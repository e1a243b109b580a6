// Splits a captured graph into stages, and each stage into its F, I and W.
#pragma once

#include <array>
#include <vector>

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
};

/// F, I and W. Messages of F go to later stages and those of I to earlier ones. W has none.
using Sections = std::array<Section, 3>;

inline constexpr size_t kForward = 0;
inline constexpr size_t kInputGradient = 1;
inline constexpr size_t kWeightGradient = 2;

/// Leaves out the nodes that nothing needs, and those that continue a chained update, which must
/// see the micro-batches in order. The caller computes those from the results.
std::vector<Sections> partition(const graph::Capture& capture, const graph::Cut& cut);

}  // namespace headrace::compile
