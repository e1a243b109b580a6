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
  const Call* call = nullptr;  // its own, in `accumulate`
};

void assign_seeds(std::vector<Chunk>& chunks, uint64_t seed);

/// Throws `ArgumentError` if no input is split.
const Input& first_split(const Call& call);

/// The call's, with each dimension counted from the front. Throws `ArgumentError` for one that a
/// tensor lacks, and for two that were given and differ in size.
std::vector<Input> batch_inputs(const Call& call);

/// Of the first of those that is split. Throws `ArgumentError` if there is none or it has none.
int64_t count_rows(const std::string& caller, const std::vector<Input>& inputs);

/// At most `count` numbers, none of them 0, that differ by at most one and add up to `rows`.
std::vector<int64_t> even_rows(int64_t rows, int64_t count);

// These are differentiable.

Chunk whole_chunk(const std::string& caller, const std::vector<Input>& inputs, uint64_t seed);

/// Into chunks of these rows.
std::vector<Chunk> split(const std::vector<Input>& inputs, const std::vector<int64_t>& rows,
                         uint64_t seed);

/// Into at most `count`. Throws `ArgumentError` unless the inputs that are split have the same
/// rows.
std::vector<Chunk> split(const Call& call, int count, uint64_t seed = 0);

/// A chunk for each of its batches.
std::vector<Chunk> chunks_of_batches(const Call& call, uint64_t seed);

/// A micro-batch's tensors, under the names of the call's inputs.
std::vector<graph::NamedTensor> named_arguments(const Call& call,
                                                const std::vector<at::Tensor>& tensors);

/// The arguments for a micro-batch of the batch's first `rows`.
std::vector<at::Tensor> first_rows(const Call& call, int64_t rows);

}  // namespace headrace::pipeline
