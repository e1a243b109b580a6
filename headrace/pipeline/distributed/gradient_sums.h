// Completes a step's gradients, of which each process has computed a part.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/distributed/buckets.h"
#include "headrace/pipeline/distributed/coordinator.h"
#include "headrace/pipeline/distributed/holdings.h"

namespace headrace::pipeline {

class GradientSums {
 public:
  /// Before the step.
  GradientSums(Coordinator& coordinator, const Holdings& holdings, const Call& call,
               const Batch& batch, Gradients& gradients);

  /// Null with one replica.
  [[nodiscard]] Buckets* buckets() { return buckets_ ? &*buckets_ : nullptr; }

  /// Leaves each rank with the whole gradients of the arguments and of what it holds, the same to
  /// the last bit on each holder, and with no others.
  void complete();

  /// A scaler skips a step whose gradients overflow, and must do so on all ranks or on none. So if
  /// any rank has a gradient that is not finite, this gives each rank one.
  void spread_overflow();

 private:
  void check_history(const Input& input);
  void name(const std::string& name, const at::Tensor& tensor);
  [[nodiscard]] std::vector<graph::NamedTensor> named_gradients() const;
  void sum_over_replicas();
  void sum_over_ranks();
  void add_in_order(const Messages& gathered);

  Coordinator& coordinator_;
  const Holdings& holdings_;
  const Call& call_;
  Gradients& gradients_;
  std::unordered_map<const void*, std::string> names_;
  std::unordered_map<std::string, at::Tensor> tensors_;
  std::optional<Buckets> buckets_;
};

}  // namespace headrace::pipeline
