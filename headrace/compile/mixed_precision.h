// Passes for a model that computes in half precision over several micro-batches.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::compile {

/// Has the operators that read equal casts, as autocast makes one for each linear layer, read the
/// first. In a pipeline a weight's would then travel between stages.
void share_casts(graph::Graph& graph, bool of_weights);

/// Marks each cast of a weight to half precision that a matmul or the like reads, so that it runs
/// once for all micro-batches.
void mark_weight_casts(graph::Capture& capture);

/// Makes float32 the results of matmuls and sums that only gradients read, so that a gradient is
/// rounded once and not for each micro-batch.
void widen_gradients(graph::Capture& capture);

}  // namespace headrace::compile
