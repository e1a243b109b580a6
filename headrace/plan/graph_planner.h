// Times a capture's operators, and from that chooses its cut and its schedule.
#pragma once

#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/graph/cut.h"
#include "headrace/plan/planner.h"

namespace headrace::plan {

/// In seconds, and 0 for a node that does not run for each micro-batch.
std::vector<double> node_times(const graph::Capture& capture);

struct GraphPlan {
  graph::Cut cut;
  Plan plan;
};

/// Throws `ArgumentError` if the model cannot give the stages that the ranks need.
GraphPlan plan_graph(const graph::Capture& capture, const Constraints& constraints);

}  // namespace headrace::plan
