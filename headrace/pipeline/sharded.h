// Stages know only plain tensors. So a sharded model's state enters them as this rank's pieces, and
// its outputs leave them whole.
#pragma once

#include <vector>

#include "headrace/pipeline/call.h"
#include "headrace/pipeline/distributed/crew.h"

namespace headrace::pipeline {

/// Throws `ArgumentError` for a sharded argument, and for state that is pending or is sharded over
/// ranks that run other stages or rows. `crew` may be null.
void check_sharding(const Call& call, const Crew* crew);

/// The first sharded entry of the state, or null.
const graph::NamedTensor* first_sharded(const Call& call);

/// For a call whose state is sharded: the same with leaves over this rank's pieces, and with their
/// layouts in its key. Its subject is not to be run.
Call with_pieces(const Call& call);

/// Hands the `.grad` of each piece on to the tensor of which it is one.
void assemble_gradients(const Call& call, const Call& pieces);

/// The subject, with whole outputs.
graph::Subject with_whole_outputs(graph::Subject subject);

}  // namespace headrace::pipeline
