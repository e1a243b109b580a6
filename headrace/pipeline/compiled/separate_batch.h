// Micro-batches that are batches of their own, each with its own trace: those of `accumulate`, and
// all of them under `per_microbatch`.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "headrace/compile/tracer.h"
#include "headrace/pipeline/compiled/batch.h"
#include "headrace/pipeline/compiled/updates.h"

namespace headrace::pipeline {

class SeparateBatch final : public CompiledBatch {
 public:
  /// Takes a trace and a variant for each chunk.
  SeparateBatch(const Setup& setup, const Call& call, std::vector<Chunk> chunks,
                std::vector<compile::Traced> traces,
                const std::vector<std::shared_ptr<const Variant>>& variants);

  Loss step(double scale, runtime::Gradients& gradients) override;
  Gathered forward() override;
  std::vector<graph::NamedTensor> commit() override;
  graph::Tensors differentiable_inputs() override;
  void backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) override;
  [[nodiscard]] bool keeps_tensors() const override;
  [[nodiscard]] bool is_random() const override;
  [[nodiscard]] bool uses_half_precision() const override;
  void rewind() override;

 private:
  std::vector<LossShare> shares(bool have_run);
  double set_loss_cotangents(double scale);
  void fill_survivors(bool has_backward);

  std::vector<compile::Traced> traces_;
  std::vector<bool> is_split_;  // by argument
  MicroBatches microbatches_;
  std::vector<Write> writes_;
};

}  // namespace headrace::pipeline
