// Turns the micro-batches' outputs into the whole batch's.
#pragma once

#include <vector>

#include "headrace/pipeline/batch.h"

namespace headrace::pipeline {

/// Each micro-batch's outputs in turn, as new tensors with no history.
graph::Tensors gather_outputs(const Call& call, Batch& batch);

/// Concatenates what has a batch dimension and reduces scalars as the loss is. Differentiable.
graph::Tensors merge_outputs(const Call& call, Batch& batch, const graph::Tensors& gathered,
                             Reduction reduction);

}  // namespace headrace::pipeline
