// Finds how a scalar output reduces the batch, so that micro-batches can be weighed to match.
#pragma once

#include "headrace/graph/capture.h"
#include "headrace/graph/recorder.h"

namespace headrace::graph {

/// Records the operators that count the targets, too.
Reduced find_reduction(ValueId scalar, Recorder& recorder);

}  // namespace headrace::graph
