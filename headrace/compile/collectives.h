// Steps that start a shard's collective and wait for it, with other work in between.
#pragma once

#include <memory>
#include <vector>

#include "headrace/compile/step.h"

namespace headrace::compile {

/// Null unless the node is a collective. It needs `overlap_collectives`, which adds its wait.
std::unique_ptr<Step> make_collective(const graph::Graph& graph, const graph::Node& node);

/// Waits for each as late as it can, but before the next starts. The weights' gradients just before
/// one move behind its start, since no step reads them.
std::vector<std::unique_ptr<Step>> overlap_collectives(std::vector<std::unique_ptr<Step>> steps);

}  // namespace headrace::compile
