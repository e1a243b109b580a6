// Weighs the micro-batches' losses so that they add up to the whole batch's.
#pragma once

#include <string_view>
#include <vector>

#include "headrace/pipeline/batch.h"

namespace headrace::pipeline {

/// How a scalar output reduces over the rows, where its graph shows that.
std::optional<Reduction> reduction_of(const MicroBatch& microbatch, size_t output);

/// What one micro-batch's scalar output is a mean over: its counted targets, or else its rows.
double count_of(MicroBatch& microbatch, size_t output);

class Loss {
 public:
  /// Sets each micro-batch's cotangent. Throws `ArgumentError` if the loss is seen to reduce in
  /// another way than `reduction` says.
  Loss(Batch& batch, Reduction reduction, double scale);

  [[nodiscard]] Reduction reduction() const { return reduction_; }

  // Once the stages have run:

  /// Empty unless the loss has a term that these weights get wrong.
  [[nodiscard]] std::string_view warning() const;
  /// What each micro-batch's loss is multiplied by in the batch's.
  [[nodiscard]] std::vector<double> weights() const;
  [[nodiscard]] at::Tensor value() const;
  /// What the gradients must still be multiplied by, if the counts were not known beforehand.
  [[nodiscard]] double correction() const;

 private:
  [[nodiscard]] double total_count() const;

  Batch& batch_;
  Reduction reduction_;
  bool counts_are_known_ = true;
  double divisor_ = 1;  // of the cotangents
};

}  // namespace headrace::pipeline
