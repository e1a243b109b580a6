// A drop-in schedule's losses: how each reduces its rows, and how they are weighed as they come.
#pragma once

#include <optional>
#include <unordered_map>

#include "headrace/graph/graph.h"

namespace headrace::pipeline {

// Follows a drop-in schedule's loss, whose gradients `scale_grads` divides: whether it is a sum,
// and how many targets a mean cross-entropy counts.

struct Reduced {
  bool is_sum = false;
  std::optional<double> count;
};

class ReductionTracker {
 public:
  /// `rows` are the micro-batch's. A sum that is divided by a multiple of them is a mean.
  explicit ReductionTracker(int64_t rows) : rows_(rows) {}

  /// Has `proceed` call the operator.
  void observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);

  [[nodiscard]] std::optional<Reduced> find(const at::Tensor& tensor) const;

 private:
  struct Entry {
    c10::Storage storage;  // keeps its address from being reused
    Reduced reduced;
  };

  [[nodiscard]] std::optional<Reduced> follow(const graph::Operator& op,
                                              const graph::Stack& arguments) const;

  int64_t rows_;
  std::unordered_map<const void*, Entry> entries_;  // by storage, so that views are covered
  const void* averaged_ = nullptr;                  // the last result that may hold means
};

// Weighs the losses of local stages as they come, before their total count is known.

/// For an average, a loss that is a mean counts by its targets or its rows, and a sum counts once.
class Weighing {
 public:
  explicit Weighing(bool averages) : averages_(averages) {}

  /// All ones, as long as the micro-batches count alike.
  at::Tensor cotangent(const at::Tensor& loss, int64_t rows, const Reduced& reduced);

  /// What the gradients must still be multiplied by.
  [[nodiscard]] double factor() const { return total_ > 0 ? unit_.value_or(1) / total_ : 1; }

 private:
  bool averages_;
  bool are_sums_ = false;
  std::optional<double> unit_;
  double total_ = 0;
};

}  // namespace headrace::pipeline
