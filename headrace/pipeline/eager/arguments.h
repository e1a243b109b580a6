// A call's arguments as eager stages get them, and what becomes of the stages' writes to them.
#pragma once

#include <vector>

#include "headrace/graph/graph.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

class LentArguments {
 public:
  /// Refers to `chunks`. The last `targets` of each one's tensors go to the plan's last stage, and
  /// the others to its first.
  LentArguments(const std::vector<Chunk>& chunks, size_t targets, const Plan& plan,
                const Settings& settings);

  [[nodiscard]] const graph::Tensors& of(size_t microbatch) const { return lent_[microbatch]; }

  /// Once the stages have run. Passes their writes on to the caller's tensors, or refuses them.
  void take_back() const;

 private:
  void write_back(size_t microbatch, size_t argument) const;

  const std::vector<Chunk>& chunks_;
  bool spans_processes_;
  std::vector<graph::Tensors> lent_;
};

}  // namespace headrace::pipeline
