// The memory plans of this process's ranks, for the latest few kinds of step.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/settings.h"
#include "headrace/plan/memory_plan.h"

namespace headrace::pipeline {

/// By rank, and empty for those of other processes.
using MemoryPlan = std::shared_ptr<const std::vector<plan::RankMemory>>;

class MemoryPlans {
 public:
  /// Refers to `settings`. With `only_rank`, the others are in other processes.
  MemoryPlans(Schedule schedule, const Settings& settings, std::optional<int> only_rank)
      : schedule_(std::move(schedule)), settings_(settings), only_rank_(only_rank) {}

  /// `variants` are by micro-batch.
  MemoryPlan of(const std::vector<const Variant*>& variants, bool has_backward);

 private:
  struct Entry {
    std::vector<uint64_t> variants;  // their serial numbers
    bool has_backward = false;
    MemoryPlan plan;
  };

  Schedule schedule_;
  const Settings& settings_;
  std::optional<int> only_rank_;
  std::list<Entry> entries_;
};

/// Whether that micro-batch's F runs again before its I.
bool recomputes(const Settings& settings, const Variant& variant, size_t microbatch, size_t count);

}  // namespace headrace::pipeline
