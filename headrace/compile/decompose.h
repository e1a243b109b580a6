// Takes operators apart where a part can then join a generated kernel.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::compile {

void decompose(graph::Graph& graph);

}  // namespace headrace::compile
