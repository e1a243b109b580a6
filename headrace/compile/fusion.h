// Groups pointwise operators into kernels, in one pass over the nodes.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "headrace/compile/expression.h"
#include "headrace/compile/loop_nest.h"

namespace headrace::compile {

/// A node for ATen, or pointwise nodes that run as one loop nest.
struct Group {
  std::vector<graph::NodeId> nodes;
  std::vector<Pointwise> code;  // one per node, or none
  std::optional<LoopNest> nest;
};

/// The groups come in an order in which they can run.
std::vector<Group> fuse(const graph::Graph& graph, std::span<const graph::NodeId> nodes);

}  // namespace headrace::compile
