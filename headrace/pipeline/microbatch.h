// Splits a batch into micro-batches, and finds the batch again in their outputs.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/pipeline/call.h"

namespace headrace::pipeline {

struct Chunk {
  int64_t rows = 0;
  std::vector<at::Tensor> views;      // of the caller's tensors
  std::vector<at::Tensor> arguments;  // the same, copied where they are not dense
};

/// At most `count` chunks, none of them empty, whose rows differ by at most one. Differentiable.
std::vector<Chunk> split(const Call& call, int count);

/// The dimension of the first input that is split.
int64_t batch_dim(const Call& call);

/// The dimension that grows with the rows in one output of each chunk, trying `preferred` first.
/// With `exact`, it must equal them.
std::optional<int64_t> find_batch_dim(const std::vector<at::Tensor>& parts,
                                      const std::vector<int64_t>& rows, int64_t preferred,
                                      bool exact);

}  // namespace headrace::pipeline
