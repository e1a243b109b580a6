// Replicas each pass their own rows, and the model's code must see them all.
#pragma once

#include <vector>

#include "headrace/pipeline/call.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/shard/partition.h"

namespace headrace::pipeline {

inline constexpr std::string_view kJoiningRows = "joining the replicas' rows";

struct JointInputs {
  /// Differentiable. One with a `dim` has all replicas' rows, in their order.
  std::vector<Input> inputs;
  std::vector<bool> is_alike;  // by input: all replicas passed the same
  std::vector<int64_t> rows;   // by replica
  /// They differ in more than their rows, as in their lengths, so that no one batch holds them.
  /// Each replica's own rows then stand in for the others'.
  bool are_apart = false;

  /// This replica's part of one of the inputs.
  [[nodiscard]] at::Tensor own_rows(size_t input, const at::Tensor& whole) const;

  std::vector<int64_t> starts;  // of this replica's part, by input
  std::vector<int64_t> lengths;
};

/// Adds this replica's batched arguments to a sync point.
void offer_rows(const Call& call, runtime::Coordinator::SyncPoint& point);

/// From what was `heard` there. `inputs` are the call's, perhaps with other batch dimensions.
JointInputs join_replicas(const Call& call, const std::vector<Input>& inputs,
                          const runtime::Messages& gathered, int self);

/// For `accumulate`, where all replicas were given the same batches and each runs only some. Throws
/// `ArgumentError` if the graph needs more of them than a sum of gradients.
void check_dealable(const Call& call, const graph::Capture& capture);

/// Of each micro-batch, and then its replica, where each replica divides its own.
std::pair<std::vector<int64_t>, std::vector<size_t>> rows_by_microbatch(
    const std::vector<int64_t>& rows, const std::function<std::vector<int64_t>(int64_t)>& divide);

/// For replicas that are apart, where the graph needs the batch that does not exist.
[[noreturn]] void refuse_apart(const std::string& caller, const std::string& cause);

/// Refuses a partition that does.
void check_apart(const std::string& caller, const shard::Partition& partition);

}  // namespace headrace::pipeline
