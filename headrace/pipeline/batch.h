// One call's micro-batches, each bound to a variant of its own, on their way through the ranks.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "headrace/comm/threads.h"
#include "headrace/pipeline/compiled_task.h"
#include "headrace/pipeline/gradients.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/settings.h"

namespace headrace::pipeline {

/// The threads of a pipeline's ranks, and what they keep from one call to the next.
struct Ranks {
  explicit Ranks(int count) : threads(count), pools(count) {}

  comm::ThreadGroup threads;
  std::vector<compile::BufferPool> pools;
  GradientBuffers gradient_buffers;
};

class MicroBatch {
 public:
  MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
             const std::vector<graph::NamedTensor>& state, uint64_t seed);

  [[nodiscard]] const graph::Capture& capture() const { return variant_->capture(); }
  [[nodiscard]] const Variant& variant() const { return *running_; }
  [[nodiscard]] const Chunk& chunk() const { return chunk_; }
  [[nodiscard]] uint64_t seed() const { return seed_; }
  /// The caller's own tensor for each source, and undefined for cotangents.
  [[nodiscard]] const graph::Tensors& origins() const { return origins_; }
  /// What the stages read for each source.
  graph::Tensors& sources() { return sources_; }
  graph::Evaluator& values() { return values_; }

  /// Of a result, once its stage has run, or of a value that depends on no weight.
  at::Tensor evaluate(const graph::Ref& ref);
  /// Zeros if `cotangent` is undefined.
  void set_cotangent(size_t output, const at::Tensor& cotangent);
  /// Fits `variant()` to the cotangents that were set, and says whether that changed it.
  bool drop_unused_outputs(const graph::Cut& cut);
  /// Throws if a source no longer has the type that the stages were compiled for.
  void check_sources() const;

 private:
  Chunk chunk_;
  std::shared_ptr<const Variant> variant_;
  const Variant* running_;
  std::vector<bool> unused_;  // by output
  uint64_t seed_;
  graph::Tensors origins_;
  graph::Tensors sources_;
  graph::Evaluator values_;
};

class Batch {
 public:
  std::deque<MicroBatch> microbatches;

  /// Passes that include the backward one need the cotangents, and add to `gradients`.
  void run(Passes passes, const Schedule& schedule, Checkpoint checkpoint, Ranks& ranks,
           Gradients* gradients);

  [[nodiscard]] bool is_random() const;

  /// Whether the last run left the activations for a backward pass.
  [[nodiscard]] bool awaits_backward() const { return !tasks_.empty(); }

 private:
  void make_tasks(const Schedule& schedule, Checkpoint checkpoint, Ranks& ranks);
  void bind_accumulators(const Schedule& schedule, Gradients& gradients);
  CompiledTask& task(size_t microbatch, size_t stage);

  Tasks tasks_;
  std::deque<std::vector<compile::Accumulator*>> accumulators_;
};

}  // namespace headrace::pipeline
