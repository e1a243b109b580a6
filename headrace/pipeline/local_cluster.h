// The cluster that a pipeline's ranks run on.
#pragma once

#include "headrace/pipeline/call.h"
#include "headrace/pipeline/settings.h"
#include "headrace/runtime/coordinator.h"

namespace headrace::pipeline {

/// With the links that have been measured, and usual ones for the rest. `memory` is each rank's
/// share of its GPU's.
Cluster local_cluster(const Call& call, const Settings& settings);

/// Asks the ranks for their machines, and measures the links that no earlier run has. Within a call
/// of the `coordinator`, whose ranks all form one pipeline. Only the first gets the rates.
Cluster measure_cluster(const Call& call, const Settings& settings,
                        runtime::Coordinator& coordinator);

/// Gives a cluster of this machine's cores the link that has been measured between them, if any.
Cluster with_measured_link(Cluster cluster);

/// What a plan may count on, since the allocator wastes some and libraries take some.
inline int64_t usable_memory(const Cluster& cluster) {
  return static_cast<int64_t>(0.9 * cluster.memory);
}

}  // namespace headrace::pipeline
