// What operators and messages cost, in seconds.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::graph {

/// From arithmetic and bytes, for about one core.
double cost_of(const Graph& graph, const Node& node);

/// Of handing a buffer to another rank.
double transfer_cost(const TensorType& type);

/// Of a message, whatever it holds.
inline constexpr double kMessageLatency = 5e-6;

}  // namespace headrace::graph
