// The passes that a capture goes through before it is cut into stages or passes, in their order.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::compile {

void optimize_function(graph::Capture& capture);

/// For a pipeline, whose micro-batches add their gradients to the same accumulators.
void optimize_microbatch(graph::Capture& capture, graph::Goal goal);

}  // namespace headrace::compile
