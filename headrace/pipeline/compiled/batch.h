// A batch in compiled stages, each micro-batch bound to a variant of its own.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/compile/weight_casts.h"
#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/compiled/binding.h"
#include "headrace/pipeline/compiled/planner.h"
#include "headrace/pipeline/compiled/task.h"
#include "headrace/pipeline/compiled/updates.h"

namespace headrace::pipeline {

class CompiledBatch final : public Batch {
 public:
  /// Takes a variant per chunk.
  CompiledBatch(std::shared_ptr<Site> site, std::shared_ptr<const CompiledLayout> layout,
                const Call& call, std::vector<Chunk> chunks,
                const std::vector<std::shared_ptr<const Variant>>& variants,
                std::optional<OutputShapes> probe);

  Loss step(double scale, Gradients& gradients, Buckets* buckets) override;
  Gathered forward() override;
  std::vector<graph::NamedTensor> commit() override;
  graph::Tensors differentiable_inputs() override;
  void backward(const graph::Tensors& cotangents, Gradients& gradients) override;
  [[nodiscard]] bool is_random() const override;
  [[nodiscard]] bool uses_half_precision() const override;
  [[nodiscard]] graph::Tensors run_unsplit(const Call& call,
                                           const graph::Tensors& arguments) const override;
  void rewind() override;

 private:
  std::vector<LossShare> shares(bool have_run);
  double set_loss_cotangents(double scale);
  void run(Passes passes, Gradients* gradients, Buckets* buckets = nullptr);
  void make_tasks(Buckets* buckets);
  void expect_terms(Buckets& buckets) const;
  void share_results(Passes passes);
  [[nodiscard]] bool runs(size_t stage) const;
  void bring_sources(Passes passes);
  void bind_accumulators(Gradients& gradients);
  CompiledTask& task(size_t microbatch, size_t stage);

  std::shared_ptr<const CompiledLayout> layout_;
  std::optional<OutputShapes> probe_;
  std::optional<Loan> loan_;
  std::vector<bool> is_split_;  // by argument
  MicroBatches microbatches_;
  Tasks tasks_;                              // kept between a forward pass and its backward pass
  std::vector<compile::WeightCasts> casts_;  // by rank, for as long as the tasks
  std::deque<std::vector<compile::Accumulator*>> accumulators_;
  std::vector<Write> writes_;
};

}  // namespace headrace::pipeline
