// Runs the step for one node on zeros, to measure what no formula gives. Each result is remembered.
// Not for a parallel region, where oneDNN would wait for threads that never come.
#pragma once

#include <cstdint>

#include "headrace/graph/graph.h"

namespace headrace::plan {

/// In seconds, and 0 if it fails.
double measure_time(const graph::Graph& graph, const graph::Node& node);

/// What it takes from the arena besides its results. `estimate` if it fails, is large, or stands
/// for a GPU's.
int64_t measure_workspace(const graph::Graph& graph, const graph::Node& node, int64_t estimate);

}  // namespace headrace::plan
