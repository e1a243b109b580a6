// Writes cross-entropy as pointwise operators and sums over each row, which fuse with what makes
// the logits. The backward pass then needs only those and two numbers for each row, and the
// targets' count no longer waits for them.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::compile {

/// Those of rows of classes. With `any_layout`, also those whose classes are the second of more
/// dimensions, which gain only if they are then computed in chunks.
void split_cross_entropies(graph::Graph& graph, bool any_layout = false);

}  // namespace headrace::compile
