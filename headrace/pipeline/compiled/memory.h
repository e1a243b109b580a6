// The memory plans and CUDA graphs of this process's ranks, for the latest few kinds of step.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "headrace/compile/replay.h"
#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/plan.h"
#include "headrace/pipeline/settings.h"
#include "headrace/plan/memory_plan.h"

namespace headrace::pipeline {

/// Both are by rank, and empty for those of other processes.
struct MemoryPlan {
  std::vector<plan::RankMemory> ranks;
  /// Null for a rank that is not to use CUDA graphs.
  std::vector<std::unique_ptr<compile::Replay>> replays;
};

class MemoryPlans {
 public:
  /// Refers to `settings`. With `only_rank`, the others are in other processes.
  MemoryPlans(const Plan& plan, const Settings& settings, std::optional<int> only_rank);

  /// `variants` are by micro-batch.
  std::shared_ptr<const MemoryPlan> of(const std::vector<const Variant*>& variants,
                                       bool has_backward);

 private:
  struct Entry {
    std::vector<uint64_t> variants;  // their serial numbers
    bool has_backward = false;
    std::shared_ptr<const MemoryPlan> plan;
  };

  void add_replays(MemoryPlan& plan);

  Schedule schedule_;
  const Settings& settings_;
  std::optional<int> only_rank_;
  std::vector<c10::Device> devices_;  // both by rank
  std::vector<compile::GraphPool> pools_;
  std::list<Entry> entries_;
};

/// Whether that micro-batch's F runs again before its I.
bool recomputes(const Settings& settings, const Variant& variant, size_t microbatch, size_t count);

}  // namespace headrace::pipeline
