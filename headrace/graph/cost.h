// What operators and messages cost, in seconds.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::graph {

/// From arithmetic and bytes, for about one core.
double cost_of(const Graph& graph, const Node& node);

/// Of a matmul, a convolution or attention, and else 0.
double multiply_adds(const Graph& graph, const Node& node);

/// That it reads and writes.
double bytes_moved(const Graph& graph, const Node& node);

inline constexpr double kBytesPerSecond = 20e9;

/// Of handing a buffer to another rank.
double transfer_cost(const TensorType& type);

/// Of a message, whatever it holds.
inline constexpr double kMessageLatency = 5e-6;

}  // namespace headrace::graph
