// Orders a propagated graph into rounds. In each, all micro-batches go through the pipeline, and
// between two the caller computes what needs them all. Most graphs take one.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/shard/propagation.h"

namespace headrace::shard {

struct Rounds {
  using Set = uint32_t;  // of rounds, as bits
  static constexpr int kMost = 8;
  static constexpr int kNever = 1000;

  /// False if they cannot run: they are too many, or the caller would have to do what it cannot.
  bool is_possible = true;
  int count = 1;
  std::vector<Set> in_microbatches;      // by node
  std::vector<bool> in_caller;           // by node
  std::vector<int> returned_by;          // by value, the round whose result it is, or `kNever`
  std::vector<bool> is_replicated;       // by value: a micro-batch that reads it whole computes it
  std::vector<bool> is_microbatch_term;  // by term. The rest are the caller's.
  /// The nodes for which the micro-batches wait for each other, one for each round but the last.
  std::vector<NodeId> barriers;
  /// The first node for which the caller needs rows that the micro-batches compute, if any does.
  NodeId first_join = graph::kNoNode;

  // In seconds of one core:
  double work = 0;         // of the graph, run once
  double extra_work = 0;   // in further rounds, in the caller, and repeated for each micro-batch
  double weight_work = 0;  // of the nodes that apply a parameter to the batch
  double unsplit_weight_work = 0;

  /// The earlier of `first_join` and the first barrier.
  [[nodiscard]] NodeId first_obstacle() const;
};

/// Whether a micro-batch computes the operand itself, in the form in which it is used.
bool is_computed_locally(const Propagated& propagated, const Rounds& rounds, ValueId value,
                         const Use& use);

Rounds order_rounds(const graph::Capture& capture, const std::vector<bool>& live,
                    const Propagated& propagated);

}  // namespace headrace::shard
