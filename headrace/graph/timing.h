// Measures what a captured operator costs.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::graph {

/// Seconds on zeros, the best of a few runs. A process times equal calls once, so equal layers cost
/// the same and its plans repeat. Where a clock cannot tell, because the operator is very quick or
/// rejects zeros, this is `cost_of`.
double measured_cost(const Graph& graph, const Node& node);

}  // namespace headrace::graph
