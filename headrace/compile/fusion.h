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

/// Whether the node can join its readers' kernel, so that computing it again costs little.
bool fuses_cheaply(const graph::Graph& graph, const graph::Node& node);

/// The groups come in an order in which they can run.
std::vector<Group> fuse(const graph::Graph& graph, std::span<const graph::NodeId> nodes);

}  // namespace headrace::compile
