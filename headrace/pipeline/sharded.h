// Stages know only plain tensors. So a sharded model's state enters them as this rank's shards, and
// its outputs leave them whole.
#pragma once

#include <vector>

#include "headrace/pipeline/call.h"
#include "headrace/runtime/coordinator.h"

namespace headrace::pipeline {

/// Throws `ArgumentError` for a sharded argument, and for state that is pending or is sharded over
/// ranks that run other stages or rows. `coordinator` may be null.
void check_sharding(const Call& call, const runtime::Coordinator* coordinator);

/// The first sharded entry of the state, or null.
const graph::NamedTensor* first_sharded(const Call& call);

/// For a call whose state is sharded: the same with leaves over this rank's shards, and with their
/// layouts in its key. Its subject is not to be run.
Call with_shards(const Call& call);

/// Hands the `.grad` of each shard on to the tensor of which it is one.
void assemble_gradients(const Call& call, const Call& local_shards);

/// The subject, with whole outputs.
graph::Subject with_whole_outputs(graph::Subject subject);

/// The name of a tensor of the state of which some rank has no element, or else nothing. That
/// rank's graph does not show how the rows go through the others'.
std::string find_empty_shard(const Call& call);

}  // namespace headrace::pipeline
