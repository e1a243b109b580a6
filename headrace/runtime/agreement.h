// How the replicas of a pipeline come to one order of collectives, whatever each has to run.
#pragma once

#include <string>

#include "headrace/runtime/buckets.h"
#include "headrace/runtime/loop.h"

namespace headrace::runtime {

/// All that a replica's collectives follow from, as bytes.
std::string describe_step(const schedule::Step& step, const Buckets& buckets);

/// For replicas whose descriptions differ. Has the buckets plan for all of them, and returns their
/// joint step.
schedule::Step join_steps(const Messages& descriptions, const Schedule& schedule, int rank,
                          Buckets& buckets);

/// Adds those that the rank's actions issue, with its shards and, in `buckets` that are due at
/// `uses`, with its replicas.
void add_collectives(schedule::Step& joint, const Schedule& schedule, int rank, const Tasks& tasks,
                     std::span<const schedule::Bucket> buckets,
                     std::span<const schedule::Use> uses);

}  // namespace headrace::runtime
