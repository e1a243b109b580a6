// Estimates from arithmetic and bytes. Unlike timings they give every run, and every process, the
// same plan. Only their ratios matter; the unit is about a second on one core.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::graph {

double cost_of(const Graph& graph, const Node& node);

/// Of handing a buffer to another rank.
double transfer_cost(const TensorType& type);

/// Of a message, whatever it holds.
inline constexpr double kMessageLatency = 5e-6;

}  // namespace headrace::graph
