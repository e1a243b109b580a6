// Chooses a capture's cut and its schedule, and what its stages compute again.
#pragma once

#include <vector>

#include "headrace/compile/partition.h"
#include "headrace/plan/fit.h"
#include "headrace/plan/timing.h"

namespace headrace::plan {

struct GraphPlan {
  graph::Cut cut;
  Plan plan;

  [[nodiscard]] Trial trial() const;
};

/// With a `limit`, the plan is past it only if none that fits was found. Throws `ArgumentError` if
/// the model cannot give the stages that the ranks need.
GraphPlan plan_graph(const graph::Capture& capture, const Constraints& constraints,
                     const Rates& rates, const std::optional<MemoryLimit>& limit);

/// Of receiving all of its messages.
double receiving_time(const graph::Graph& graph, const compile::Section& section,
                      const Rates& rates);

/// Where ranks compute while messages travel, those delay the receiver and do not occupy it.
/// `receiving` is the time of all the stages' messages for one micro-batch.
double latency_of(double receiving, size_t stages, const Rates& rates);

}  // namespace headrace::plan
