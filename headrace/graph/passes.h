// Clean-up after capture, which frees each weight's gradient to be computed where and when it
// suits.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::graph {

void clean_up(Capture& capture);

/// For each node, whether the outputs, gradients, updates or an effect need it.
std::vector<bool> live_nodes(const Capture& capture);

}  // namespace headrace::graph
