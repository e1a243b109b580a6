// The passes that a capture goes through before it is cut into stages or passes, in their order.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::compile {

// Passes for a model that computes in half precision over several micro-batches.

/// Has the operators that read equal casts, as autocast makes one for each linear layer, read the
/// first. In a pipeline a weight's would then travel between stages.
void share_casts(graph::Graph& graph, bool of_weights);

/// Marks each cast of a weight to half precision that a matmul or the like reads, so that it runs
/// once for all micro-batches.
void mark_weight_casts(graph::Capture& capture);

/// Makes float32 the results of matmuls and sums that only gradients read, so that a gradient is
/// rounded once and not for each micro-batch.
void widen_gradients(graph::Capture& capture);

void optimize_function(graph::Capture& capture);

/// For a pipeline, whose micro-batches add their gradients to the same accumulators.
void optimize_microbatch(graph::Capture& capture, graph::Goal goal);

}  // namespace headrace::compile
