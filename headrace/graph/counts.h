// Finds what a scalar output is a mean over, so that micro-batches can be weighed by it.
#pragma once

#include "headrace/graph/capture.h"
#include "headrace/graph/recorder.h"

namespace headrace::graph {

/// Fills in `count`, `mixed_counts` and `is_sum`, recording the operators that count.
void find_counts(Output& output, Recorder& recorder);

}  // namespace headrace::graph
