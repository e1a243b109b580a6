// Runs micro-batches through compiled stages, each bound to a variant of its own.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/compile/weight_casts.h"
#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/compiled/layout.h"
#include "headrace/pipeline/compiled/task.h"

namespace headrace::pipeline {

class CompiledBatch : public Batch {
 public:
  struct Setup {
    std::shared_ptr<runtime::Executor> executor;
    std::shared_ptr<const Settings> settings;
    std::shared_ptr<const CompiledLayout> layout;
    std::shared_ptr<void> fetched_weights;  // these two as in `Batch`
    std::shared_ptr<runtime::Buckets> buckets;
  };

  [[nodiscard]] graph::Tensors run_unsplit(const Call& call,
                                           const graph::Tensors& arguments) const override;

 protected:
  /// `facts` are what the processes must share beyond the graphs.
  CompiledBatch(Setup setup, std::vector<Chunk> chunks, runtime::Facts facts);

  /// Raises `peak_bytes` to what a step of these micro-batches needs, and throws if that is past
  /// the limit.
  void predict_peaks(const std::vector<const Variant*>& variants);
  /// Leaves each one's results among its values. A backward pass alone continues the last run.
  void run(MicroBatches& microbatches, runtime::Passes passes, runtime::Gradients* gradients);
  /// Whether the last run was a forward pass, whose activations are still held.
  [[nodiscard]] bool can_resume() const { return !tasks_.empty(); }
  [[nodiscard]] const CompiledLayout& layout() const { return *layout_; }

 private:
  void make_tasks(MicroBatches& microbatches);
  void place_buffers(const std::vector<const Variant*>& variants, runtime::Passes passes,
                     runtime::Gradients* gradients);
  compile::Replay::Conditions conditions_of(const MicroBatches& microbatches, int rank);
  std::vector<compile::Replay*> begin_replays(const MicroBatches& microbatches);
  [[nodiscard]] std::vector<schedule::Use> uses_of(const std::vector<const Variant*>& variants,
                                                   bool has_backward) const;
  /// Beside what the memory plan has: this rank's shards, and the room that is left for whole
  /// weights and gradients.
  [[nodiscard]] MemoryUse shard_memory(const Variant& variant) const;
  [[nodiscard]] int64_t spare_bytes(const MemoryPlan& memory, const Variant& variant) const;
  void share_results(MicroBatches& microbatches, runtime::Passes passes);
  [[nodiscard]] bool runs(size_t stage) const;
  void bring_sources(MicroBatches& microbatches, runtime::Passes passes);
  void bind_accumulators(const MicroBatches& microbatches, runtime::Gradients& gradients);
  CompiledTask& task(size_t microbatch, size_t stage);

  std::shared_ptr<const CompiledLayout> layout_;
  runtime::Facts facts_;
  std::shared_ptr<const MemoryPlan> memory_;  // that the tasks follow
  runtime::Tasks tasks_;                      // kept between a forward pass and its backward pass
  std::vector<compile::WeightCasts> casts_;   // by rank, for as long as the tasks
  std::deque<std::vector<compile::Accumulator*>> accumulators_;
};

bool has_half_precision(const graph::Graph& graph);

}  // namespace headrace::pipeline
