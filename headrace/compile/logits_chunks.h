// Writes a region's nodes once for each chunk of its rows, and those that join the results.
#pragma once

#include <map>
#include <vector>

#include "headrace/compile/logits_region.h"

namespace headrace::compile {

/// The most rows of these logits that a chunk has.
int64_t rows_per_chunk(const graph::TensorType& logits);

struct Chunking {
  graph::Node model;  // whose pass and position the nodes get
  /// Values to read in place of others.
  std::map<graph::ValueId, graph::ValueId> inputs;
  /// For the members' results that are wanted whole, the value of the same type to make.
  std::map<graph::ValueId, graph::ValueId> outputs;
};

/// Each chunk's, by the member's own result. A sum over rows is in single precision or better.
using ChunkResults = std::map<graph::ValueId, std::vector<graph::Ref>>;

ChunkResults add_chunks(graph::Graph& graph, const LogitsRegion& region, const Chunking& chunking);

}  // namespace headrace::compile
