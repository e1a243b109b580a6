// A call's graphs under any number of shards and micro-batches, made with no peer and no weights.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "headrace/graph/relocation.h"
#include "headrace/layout/placement.h"
#include "headrace/pipeline/call.h"
#include "headrace/shard/partition.h"

namespace headrace::pipeline {

/// The model's code runs, and is rewound. Hold a `graph::DryRun`.
class DryTraces {
 public:
  /// With `are_separate`, each micro-batch is a batch of its own.
  DryTraces(Call call, graph::Goal goal, c10::Device device, bool are_separate);

  /// Traces the model as the first of so many shards. Returns false if it has no weight to shard or
  /// cannot run so, unless it `must`.
  bool add(int shards, bool must);

  [[nodiscard]] const std::map<std::string, Placement>& placements(int shards) const {
    return traces_.at(shards).placements;
  }
  /// Of the batch, or the number of the call's batches.
  [[nodiscard]] const graph::Trace& unsharded() const { return traces_.at(1).trace; }
  [[nodiscard]] int64_t rows() const;
  [[nodiscard]] const Call& call() const { return call_; }

  /// `request` needs no dimensions.
  [[nodiscard]] shard::Partition partition(int shards, shard::Partitioning request) const;
  /// A batch of its own with so many rows, as it will be compiled.
  [[nodiscard]] graph::Capture separate(int shards, int64_t rows) const;

 private:
  struct Entry {
    std::map<std::string, Placement> placements;
    graph::Trace trace;
  };

  [[nodiscard]] graph::Trace trace(int shards, const std::map<std::string, Placement>& placements,
                                   const graph::Tensors& arguments) const;

  Call call_;
  graph::Goal goal_;
  c10::Device device_;
  bool are_separate_;
  std::deque<graph::Swap> buffers_;
  graph::Tensors arguments_;
  std::map<int, Entry> traces_;  // by shards
};

}  // namespace headrace::pipeline
