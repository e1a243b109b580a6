// A batch that was traced whole, and whose graph is split into those of its micro-batches.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/compile/tracer.h"
#include "headrace/pipeline/compiled/batch.h"
#include "headrace/pipeline/partition_run.h"
#include "headrace/pipeline/replica_rows.h"

namespace headrace::pipeline {

/// A partition, and a variant in place of each of its graphs.
struct Partitioned {
  shard::Partitioning request;
  std::shared_ptr<const shard::Partition> partition;
  std::vector<std::vector<std::shared_ptr<const Variant>>> variants;  // by round
};

class WholeBatch final : public CompiledBatch {
 public:
  /// `whole` has the whole batch, and the step's seed. `joint` is what that was made of, if there
  /// are replicas.
  WholeBatch(const Setup& setup, const Call& call, Chunk whole, compile::Traced traced,
             Partitioned partitioned, std::optional<JointInputs> joint);

  Loss step(double scale, runtime::Gradients& gradients) override;
  void add_own_terms(runtime::Gradients& gradients, const runtime::Parameters* parameters) override;
  Gathered forward() override;
  std::vector<graph::NamedTensor> commit() override;
  graph::Tensors differentiable_inputs() override;
  void backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) override;
  [[nodiscard]] size_t microbatches() const override;
  [[nodiscard]] bool is_whole() const override { return true; }
  [[nodiscard]] bool keeps_tensors() const override { return !traced_.survivors.empty(); }
  [[nodiscard]] bool is_random() const override;
  [[nodiscard]] bool uses_half_precision() const override;
  [[nodiscard]] dispatch::Seeding seeding(uint64_t seed) const override;
  void rewind() override;

 private:
  void bind_round(size_t index);
  bool set_gradient_inputs(size_t index);
  void run_round(size_t index, runtime::Passes passes, runtime::Gradients* gradients);
  void finish_forward();
  void fill_survivors(bool has_backward);

  std::vector<graph::NamedTensor> state_;
  graph::Tensors own_inputs_;  // as this replica passed them
  std::optional<JointInputs> joint_;
  compile::Traced traced_;
  Partitioned partitioned_;
  PartitionRun whole_;
  MicroBatches microbatches_;  // of the latest round
  std::vector<compile::Write> writes_;
};

}  // namespace headrace::pipeline
