// What each node adds to the time of a micro-batch, once it is compiled.
#pragma once

#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::compile {

/// In seconds, and 0 for a node that does not run for each micro-batch.
std::vector<double> node_times(const graph::Capture& capture);

}  // namespace headrace::compile
