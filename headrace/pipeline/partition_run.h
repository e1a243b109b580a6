// The caller's side of one call of a partitioned graph: it gives the micro-batches their inputs,
// joins their results, and computes what needs them all.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/dispatch/random.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/shard/partition.h"

namespace headrace::pipeline {

inline constexpr std::string_view kJoiningResults = "joining the micro-batches";

class PartitionRun final : public compile::Binding {
 public:
  /// `replicas` is null unless other replicas run some of the micro-batches. If they `are_apart`,
  /// only their terms of sums are joined.
  PartitionRun(std::shared_ptr<const shard::Partition> partition, const graph::Inputs& inputs,
               uint64_t seed, runtime::Coordinator* replicas, bool are_apart);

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
  runtime::Messages exchange(const std::vector<shard::PartResult>& results,
                             const std::vector<graph::Tensors>& outputs);

  std::shared_ptr<const shard::Partition> partition_;
  uint64_t seed_;
  runtime::Coordinator* replicas_;
  bool are_apart_;
  std::vector<bool> is_absent_;
};

/// The seed of a micro-batch's random operators. That of the first also serves the caller.
uint64_t seed_of_part(uint64_t seed, size_t part);

// Gives a plain run of the whole batch the random numbers that its micro-batches have drawn.

/// Refers to `draws`.
dispatch::Seeding::Divide divide_draws(const std::map<uint64_t, shard::Draw>& draws, uint64_t seed);

/// For micro-batches of these rows, where no graph says how each operator was split. That is taken
/// to be along its first dimension whose size is a multiple of their total.
dispatch::Seeding::Divide divide_draws(const std::vector<int64_t>& rows, uint64_t seed);

}  // namespace headrace::pipeline
