// A call's arguments as eager stages get them, and what becomes of the stages' writes to them.
#pragma once

#include <atomic>
#include <unordered_map>
#include <vector>

#include "headrace/graph/graph.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

class StageArguments {
 public:
  /// Refers to `chunks`. The last `targets` of each one's tensors go to the plan's last stage, and
  /// the others to its first. If they `are_dense`, those with gaps are copied.
  StageArguments(const std::vector<Chunk>& chunks, const std::vector<size_t>& targets,
                 const Plan& plan, const Settings& settings, bool are_dense);

  [[nodiscard]] const graph::Tensors& of(size_t microbatch) const { return passed_[microbatch]; }

  /// For each operator that a stage calls, on any thread.
  void note_reads(const dispatch::Stack& operands);

  /// Once the stages have run. Passes their writes on to the caller's tensors, or refuses them.
  /// Returns the micro-batch and the position of each that has changed.
  std::vector<std::pair<size_t, size_t>> take_back() const;

 private:
  void write_back(size_t microbatch, size_t argument) const;

  const std::vector<Chunk>& chunks_;
  bool spans_processes_;
  std::vector<graph::Tensors> passed_;
  /// By the storage of an argument that is passed as a copy: whether a layer has read the original.
  std::unordered_map<const void*, std::atomic<bool>> is_read_;
};

}  // namespace headrace::pipeline
