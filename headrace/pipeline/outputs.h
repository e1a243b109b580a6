// Turns the micro-batches' outputs into the whole batch's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "headrace/pipeline/call.h"
#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {

/// Where a micro-batch's tensor has its rows: along `dim`, in blocks of the rows times `inner`.
struct RowDim {
  int64_t dim = 0;
  int64_t inner = 1;
};

struct Output {
  at::Tensor tensor;  // a new one, with no history
  bool requires_grad = false;
  std::optional<RowDim> rows;  // as far as eager stages have followed them
};

/// One micro-batch's.
struct Outputs {
  int64_t rows = 0;
  std::vector<Output> tensors;
  std::shared_ptr<const void> structure;  // as the front end gave it
};

/// The shape of each of a model's outputs for some number of rows.
struct OutputShapes {
  int64_t rows = 0;
  std::vector<c10::DimVector> sizes;
};

struct Gathered {
  std::vector<Outputs> microbatches;
  bool is_fresh = false;              // there is one, whose outputs nothing else reads
  bool knows_rows = false;            // the first micro-batch's outputs say where they are
  std::vector<bool> follows_batch;    // by output, otherwise
  std::optional<OutputShapes> probe;  // for another number of rows, if all have the same
};

/// Whether the outputs' shapes for another number of rows are needed to join them.
bool needs_probe(const Gathered& gathered);

/// The micro-batches' tensors as one. `where` is of the first. Differentiable.
at::Tensor join_rows(const graph::Tensors& parts, const std::vector<int64_t>& rows, RowDim where);

/// Concatenates what grows with the rows, and reduces scalars as `reduction` says.
class Joining {
 public:
  /// Throws for an output that cannot be joined.
  Joining(const Call& call, const Gathered& gathered, Reduction reduction);

  [[nodiscard]] const std::string& warning() const { return warning_; }
  /// Differentiable.
  [[nodiscard]] graph::Tensors join(const Gathered& gathered) const;

 private:
  enum class Way : std::uint8_t { first, rows, concatenate, sum, mean };
  struct Rule {
    Way way = Way::first;
    int64_t dim = 0;
    c10::DimVector row_sizes;  // of one row's part, if it is concatenated
  };

  [[nodiscard]] at::Tensor join(const Gathered& gathered, size_t output) const;

  std::vector<Rule> rules_;
  std::string warning_;
};

// Finds how the outputs of eager stages follow the batch, with no graph to tell.

/// By output. One follows the batch unless it is the same for all micro-batches and is no sum over
/// their rows.
std::vector<bool> find_followers(const std::vector<Outputs>& microbatches);

}  // namespace headrace::pipeline
