// Takes operators apart where a part can then join a generated kernel.
#pragma once

#include "headrace/graph/graph.h"

namespace headrace::compile {

// Writes a batch norm as sums and arithmetic, where its own formula does not apply: in evaluation,
// and where the channels run along memory, so that its statistics are sums of columns.

/// Of a tensor's channels.
struct ChannelMoments {
  graph::Ref input;
  graph::Ref mean;
  graph::Ref variance;
};

/// Adds the nodes that replace a batch norm, its backward or its statistics, or returns false. A
/// norm comes right after its running statistics' update, whose sums it finds in `latest`.
bool split_batch_norm(graph::Graph& graph, const graph::Node& node, ChannelMoments& latest);

void decompose(graph::Graph& graph);

}  // namespace headrace::compile
