// How compiled stages are laid out, with the memory plans and CUDA graphs of the latest few steps.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "headrace/compile/replay.h"
#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/settings.h"
#include "headrace/plan/memory_plan.h"
#include "headrace/plan/plan.h"
#include "headrace/schedule/buckets.h"

namespace headrace::pipeline {

/// Both are by rank, and empty for those of other processes.
struct MemoryPlan {
  std::vector<plan::RankMemory> ranks;
  /// Null for a rank that is not to use CUDA graphs.
  std::vector<std::unique_ptr<compile::Replay>> replays;
};

class MemoryPlans {
 public:
  /// With `only_rank`, the others are in other processes.
  MemoryPlans(const Plan& plan, Checkpoint checkpoint, std::optional<int> only_rank);

  /// `variants` are by micro-batch.
  std::shared_ptr<const MemoryPlan> of(const std::vector<const Variant*>& variants,
                                       bool has_backward);

 private:
  struct Entry {
    std::vector<uint64_t> variants;  // their serial numbers
    bool has_backward = false;
    std::shared_ptr<const MemoryPlan> plan;
  };

  void drop_graphs(size_t rank);
  void add_replays(MemoryPlan& plan);

  Schedule schedule_;
  Checkpoint checkpoint_;
  std::optional<int> only_rank_;
  std::vector<c10::Device> devices_;  // these three by rank
  std::vector<compile::GraphPool> pools_;
  std::vector<int64_t> largest_peaks_;
  std::list<Entry> entries_;  // the most recently used first
};

/// Whether that micro-batch's F runs again before its I.
bool recomputes(Checkpoint checkpoint, const Variant& variant, size_t microbatch, size_t count);

std::vector<plan::MicrobatchStages> stages_to_place(const std::vector<const Variant*>& variants,
                                                    Checkpoint checkpoint);

/// A rank's reads of gathered weights and its terms of gradients, in order. `payload` gives nothing
/// for one that the replicas have no part in.
std::vector<schedule::Use> uses_of(
    const Schedule& schedule, int rank, const std::vector<const Variant*>& variants,
    Checkpoint checkpoint, bool has_backward,
    c10::function_ref<std::optional<schedule::Payload>(const Variant::Use&)> payload);

/// `needs` are by rank. `advice` is a sentence, or empty.
[[noreturn]] void refuse_memory(const Settings& settings, int64_t limit,
                                const std::vector<MemoryUse>& needs, std::string_view advice);

/// What a pipeline's first capture has decided.
struct CompiledLayout {
  graph::Cut cut;
  Plan plan;
  StageDevices devices;
  std::shared_ptr<MemoryPlans> memory;
  int64_t memory_limit = 0;  // or 0 for none
};

}  // namespace headrace::pipeline
