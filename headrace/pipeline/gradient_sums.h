// Completes a step's gradients, of which each process has computed a part.
#pragma once

#include <string>
#include <unordered_map>

#include "headrace/pipeline/batch.h"
#include "headrace/runtime/buckets.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/holdings.h"

namespace headrace::pipeline {

class GradientSums {
 public:
  /// Before the step.
  GradientSums(runtime::Coordinator& coordinator, const runtime::Holdings& holdings,
               const Call& call, const Batch& batch, runtime::Gradients& gradients);

  /// Leaves each rank with the whole gradients of the arguments and of what it holds, the same to
  /// the last bit on each holder, and with no others.
  void complete();

  /// Of a parameter that is sharded over the replicas, any gradient that is still whole becomes a
  /// term of this rank's shard's.
  void keep_shards();

  /// A scaler skips a step whose gradients overflow, and must do so on all ranks or on none. So if
  /// any rank has a gradient that is not finite, this gives each rank one.
  void spread_overflow();

 private:
  void check_history(const Input& input);
  void name(const std::string& name, const at::Tensor& tensor);
  [[nodiscard]] std::vector<graph::NamedTensor> named_gradients() const;
  void sum_over_replicas();
  void sum_over_ranks();
  void add_in_order(const runtime::Messages& gathered);

  runtime::Coordinator& coordinator_;
  const runtime::Holdings& holdings_;
  const Call& call_;
  runtime::Gradients& gradients_;
  std::unordered_map<const void*, std::string> names_;
  std::unordered_map<std::string, at::Tensor> tensors_;
  runtime::Buckets* buckets_;  // null unless replicas take part
};

}  // namespace headrace::pipeline
