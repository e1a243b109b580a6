// Groups operators into kernels, in time about linear in their number.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "headrace/compile/kernel_plan.h"

namespace headrace::compile {

/// A node for ATen, or nodes that run as one kernel.
struct Group {
  std::vector<graph::NodeId> nodes;
  std::optional<KernelPlan> plan;
};

/// The groups come in an order in which they can run. `count_reads` says how often a value is read
/// in all, by these nodes and by anything else.
std::vector<Group> fuse(const graph::Graph& graph, std::span<const graph::NodeId> nodes,
                        c10::function_ref<int(graph::ValueId)> count_reads);

/// Whether computing a node again, inside the kernel that reads it, costs next to nothing and
/// gives the same bits.
bool fuses_cheaply(const std::optional<Formula>& formula);

}  // namespace headrace::compile
