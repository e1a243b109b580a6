// Splits a batch into micro-batches.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/pipeline/call.h"

namespace headrace::pipeline {

struct Chunk {
  int64_t rows = 0;
  std::vector<at::Tensor> views;      // of the caller's tensors
  std::vector<at::Tensor> arguments;  // the same, copied where they are not dense
  uint64_t seed = 0;
};

void assign_seeds(std::vector<Chunk>& chunks, uint64_t seed);

/// Throws `ArgumentError` if no input is split.
const Input& first_split(const Call& call);

/// At most `count` chunks, none of them empty, whose rows differ by at most one. Differentiable.
std::vector<Chunk> split(const Call& call, int count, uint64_t seed = 0);

/// A micro-batch's tensors, under the names of the call's inputs.
std::vector<graph::NamedTensor> named_arguments(const Call& call,
                                                const std::vector<at::Tensor>& tensors);

/// The arguments for a micro-batch of the batch's first `rows`.
std::vector<at::Tensor> first_rows(const Call& call, int64_t rows);

}  // namespace headrace::pipeline
