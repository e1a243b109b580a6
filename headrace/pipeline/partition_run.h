// The caller's side of one call of a partitioned graph: it gives the micro-batches their inputs,
// joins their results, and computes what needs them all.
#pragma once

#include <memory>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/pipeline/distributed/coordinator.h"
#include "headrace/shard/partition.h"

namespace headrace::pipeline {

inline constexpr std::string_view kJoiningResults = "joining the micro-batches";

class PartitionRun final : public compile::Binding {
 public:
  /// `replicas` is null unless other replicas run some of the micro-batches. If they `are_apart`,
  /// only their terms of sums are joined.
  PartitionRun(std::shared_ptr<const shard::Partition> partition, const graph::Inputs& inputs,
               uint64_t seed, Coordinator* replicas, bool are_apart);

  [[nodiscard]] const shard::Partition& partition() const { return *partition_; }

  /// By output, and undefined where one is unused. Until then there are no gradients.
  void set_cotangents(const graph::Tensors& cotangents);
  /// Whether the value is a gradient, and flows from no cotangent that has been set.
  [[nodiscard]] bool is_absent(graph::ValueId value) const { return is_absent_[value]; }

  /// Undefined if it is absent.
  at::Tensor input(const shard::PartInput& input, size_t part);
  /// Takes the outputs of the round's graph for each of this replica's micro-batches, or undefined
  /// tensors for a result that none has computed.
  void join(size_t round, const std::vector<graph::Tensors>& outputs);

  at::Tensor buffer_of(graph::ValueId value) { return evaluate(capture().graph.ref(value)); }
  /// Runs the assertions and the like that the micro-batches have not.
  void run_effects();

 private:
  [[nodiscard]] bool is_shared(const shard::PartResult& result) const;
  /// Each replica's outputs, of the results that they share.
  Messages exchange(const std::vector<shard::PartResult>& results,
                    const std::vector<graph::Tensors>& outputs);

  std::shared_ptr<const shard::Partition> partition_;
  uint64_t seed_;
  Coordinator* replicas_;
  bool are_apart_;
  std::vector<bool> is_absent_;
};

/// The seed of a micro-batch's random operators. That of the first also serves the caller.
uint64_t seed_of_part(uint64_t seed, size_t part);

}  // namespace headrace::pipeline
