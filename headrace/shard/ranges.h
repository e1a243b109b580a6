// Nodes that work on some of the rows, as a slice of the batch or a loop over it gives them, and
// those that put such parts together again.
#pragma once

#include <optional>

#include "headrace/shard/solver.h"

namespace headrace::shard {

/// Nothing unless the node is such a one. If all the rows that it reads are one micro-batch's, it
/// runs there alone, whatever its operator.
std::optional<Solution> solve_for_ranges(Solver& solver, NodeId id, RowLayouts& state);

}  // namespace headrace::shard
