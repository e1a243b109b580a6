// Turns the micro-batches' outputs into the whole batch's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "headrace/pipeline/batch.h"

namespace headrace::pipeline {

/// The shape of each of a model's outputs for some number of rows.
struct OutputShapes {
  OutputShapes(int64_t rows, const graph::Capture& capture);

  int64_t rows;
  std::vector<c10::DimVector> sizes;
};

/// Each micro-batch's outputs in turn, as new tensors with no history.
graph::Tensors gather_outputs(Batch& batch);

/// Concatenates what grows with the rows, and reduces scalars as the loss is.
class Joining {
 public:
  /// With several micro-batches, `shapes` must have at least two numbers of rows. Throws for an
  /// output that cannot be joined.
  Joining(const Call& call, Batch& batch, const std::vector<OutputShapes>& shapes,
          Reduction reduction);

  [[nodiscard]] const std::string& warning() const { return warning_; }
  /// Differentiable.
  [[nodiscard]] graph::Tensors join(const graph::Tensors& gathered) const;

 private:
  enum class Way : std::uint8_t { first, concatenate, sum, mean };
  struct Rule {
    Way way = Way::first;
    int64_t dim = 0;
    c10::DimVector row_sizes;  // of one row's part, if it is concatenated
  };

  [[nodiscard]] at::Tensor mean_of(size_t output, const graph::Tensors& parts) const;
  [[nodiscard]] at::Tensor join(size_t output, graph::Tensors parts) const;

  Batch& batch_;
  std::vector<Rule> rules_;
  std::string warning_;
};

}  // namespace headrace::pipeline
