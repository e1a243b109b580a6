// The whole batch's loss, after eager stages. It is traced on the whole batch's outputs and split
// as a compiled model is, so that each micro-batch gets its cotangent as it arrives. One that mixes
// the rows or cannot be traced waits for them all.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/compile/tracer.h"
#include "headrace/pipeline/eager/access.h"
#include "headrace/pipeline/eager/message.h"
#include "headrace/pipeline/partition_run.h"
#include "headrace/pipeline/replica_rows.h"
#include "headrace/runtime/gradients.h"

namespace headrace::pipeline {

/// What a pipeline keeps for its loss from one step to the next.
struct LossTraces {
  compile::Tracer tracer;
  std::string refusal;  // why it cannot be traced, once that is known
};

/// For one step, in the process of the last stage.
class WholeLoss {
 public:
  struct Setting {
    runtime::Coordinator* coordinator = nullptr;
    const std::vector<c10::Device>& devices;  // of the ranks, or none
    const detail::Chain& chain;
    LossTraces& traces;
    RowRegistry& registry;
    const ParameterAccess* access = nullptr;
    runtime::Gradients& gradients;
    std::vector<Input> targets;  // of all replicas
    std::vector<int64_t> rows;   // of each micro-batch, of all replicas
    std::vector<size_t> owners;  // the replica of each
    bool are_apart = false;      // as in `JointInputs`
    uint64_t seed = 0;
    double scale = 1;
    std::function<std::string()> locate;  // as in `Subject`
  };

  explicit WholeLoss(Setting setting);

  /// Takes the last stage's message for one of this replica's micro-batches. Returns a cotangent
  /// for each of its tensors, or nothing if they must wait for `finish`.
  std::optional<graph::Tensors> take(size_t microbatch, const comm::Message& output);

  /// Once all have been taken. Why their cotangents wait, if they do.
  [[nodiscard]] const std::string& barrier() const { return barrier_; }
  /// The topics of the sync points that `finish` will hold, which the other ranks must attend too.
  [[nodiscard]] std::vector<std::string> sync_points() const;

  /// Returns the loss, and leaves the cotangents that have waited, by micro-batch.
  at::Tensor finish(std::vector<graph::Tensors>& cotangents);

 private:
  [[nodiscard]] bool has_replicas() const { return setting_.owners.back() > 0; }
  [[nodiscard]] shard::SplitDim split_of(size_t output) const;
  [[nodiscard]] graph::TensorType whole_type(size_t output) const;
  [[nodiscard]] graph::Tensors call_loss(const graph::Tensors& arguments) const;
  void begin(const comm::Message& output);
  void trace();
  void check_reads(const graph::Tensors& tensors) const;
  [[nodiscard]] bool is_known_ahead(const graph::Term& term) const;
  [[nodiscard]] bool can_stream() const;
  graph::Tensors run_part(size_t index, size_t microbatch, const comm::Message* output,
                          graph::Tensors& cotangents);
  void run_round(size_t index, std::vector<graph::Tensors>& cotangents);
  void join_outputs();
  void add_term(size_t argument, const at::Tensor& term, std::vector<graph::Tensors>& cotangents);
  at::Tensor run_untraced(std::vector<graph::Tensors>& cotangents);

  Setting setting_;
  size_t first_part_ = 0;
  size_t own_parts_ = 0;
  shard::Axes axes_;
  shard::Split rows_;
  std::shared_ptr<const void> note_;             // the first output's
  std::vector<graph::TensorType> types_;         // of its tensors
  std::vector<std::optional<RowDim>> row_dims_;  // likewise
  graph::Tensors arguments_;                     // the whole batch's outputs, and then its targets
  std::optional<compile::Traced> traced_;
  std::optional<PartitionRun> whole_;
  std::string barrier_;
  std::vector<graph::Tensors> held_;  // by micro-batch: its outputs if they wait, else its results
};

/// Where the message's tensors have their rows. Throws unless each has them all, or none.
std::vector<std::optional<RowDim>> row_dims_of(const comm::Message& output, int64_t rows);

}  // namespace headrace::pipeline
