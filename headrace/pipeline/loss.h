// Weighs the micro-batches' losses so that they add up to the whole batch's.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "headrace/graph/losses.h"
#include "headrace/pipeline/settings.h"

namespace headrace::pipeline {

/// One micro-batch's part of a loss, or of another scalar.
struct LossShare {
  int64_t rows = 0;
  graph::Counted reduced;
  bool returns_count = false;  // the value is the sum of a (sum, count)
  at::Tensor value;

  /// What it is a mean over: its counted targets, or else its rows.
  [[nodiscard]] double count() const { return reduced.count.value_or(static_cast<double>(rows)); }
  /// Whether its operators show a term that reduces over the rows in this way.
  [[nodiscard]] bool has_term(Reduction reduction) const;
  /// Whether they show that it is neither: a maximum, the root of a mean, or a sum plus a mean.
  [[nodiscard]] bool is_neither_sum_nor_mean() const;
  /// Its factor in the batch's loss, before a mean is divided by the total count.
  [[nodiscard]] double weight(Reduction reduction) const;
};

double total_count(const std::vector<LossShare>& shares);

/// Throws `ArgumentError` if the loss is seen to reduce in another way than `reduction` says.
/// `is_weighed` says that this would change the gradients.
void check_reduction(const LossShare& share, Reduction reduction, bool is_weighed);

at::Tensor filled(const graph::TensorType& type, double value);

/// The loss of a batch whose stages have run.
class Loss {
 public:
  /// Each share's cotangent was its weight over `divisor`.
  Loss(std::vector<LossShare> shares, Reduction reduction, double divisor)
      : shares_(std::move(shares)), reduction_(reduction), divisor_(divisor) {}

  [[nodiscard]] Reduction reduction() const { return reduction_; }
  /// Empty unless the loss has a term that these weights get wrong.
  [[nodiscard]] std::string_view warning() const;
  /// What each micro-batch's loss is multiplied by in the batch's.
  [[nodiscard]] std::vector<double> weights() const;
  [[nodiscard]] at::Tensor value() const;
  /// What the gradients must still be multiplied by, if the counts were not known beforehand.
  [[nodiscard]] double correction() const;

 private:
  std::vector<LossShare> shares_;
  Reduction reduction_;
  double divisor_;
};

}  // namespace headrace::pipeline
