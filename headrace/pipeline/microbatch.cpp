#include "headrace/pipeline/microbatch.h"

#include <algorithm>

#include "headrace/base/error.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
namespace {

std::string unbatched_hint(const Input& input) {
  const std::string name = input.name.substr(0, input.name.find_first_of("[."));
  return concat("If \"", name, "\" is not batched, pass chunk_spec={\"", name, "\": None}.");
}

int64_t rows_of(const Call& call, const Input& input) {
  const int64_t dims = input.tensor.dim();
  if (*input.dim >= dims || *input.dim < -dims) {
    fail<ArgumentError>(call.name, ": argument \"", input.name, "\" has ",
                        counted(dims, "dimension"), ", so it cannot be split along dimension ",
                        *input.dim, ".\n", unbatched_hint(input));
  }
  return input.tensor.size(*input.dim);
}

int64_t count_rows(const Call& call) {
  if (call.is_whole) return 1;
  const Input& first = first_split(call);
  const int64_t rows = rows_of(call, first);
  for (const Input& input : call.inputs) {
    if (!dispatch::is_plain(input.tensor) && input.dim) {
      fail<ArgumentError>(call.name, ": argument \"", input.name, "\" is a sparse, nested, ",
                          "quantized or subclassed tensor. Pass a plain dense one.");
    }
    if (!input.dim || rows_of(call, input) == rows) continue;
    fail<ArgumentError>(call.name, ": argument \"", input.name, "\" has ",
                        counted(rows_of(call, input), "row"), " but \"", first.name, "\" has ",
                        rows, ", so they cannot be split alike.\n", unbatched_hint(input));
  }
  if (rows == 0) {
    fail<ArgumentError>(call.name, ": argument \"", first.name,
                        "\" has no rows. Skip empty batches, on all ranks.");
  }
  return rows;
}

at::Tensor densified(const at::Tensor& tensor) {
  return !dispatch::is_plain(tensor) || tensor.is_non_overlapping_and_dense() ? tensor
                                                                              : tensor.contiguous();
}

}  // namespace

const Input& first_split(const Call& call) {
  const auto found =
      std::ranges::find_if(call.inputs, [](const Input& input) { return input.dim.has_value(); });
  if (found == call.inputs.end()) {
    fail<ArgumentError>(call.name, ": there is no tensor to split into micro-batches. Pass one ",
                        "with a batch dimension, and leave it out of chunk_spec.");
  }
  return *found;
}

std::vector<Chunk> split(const Call& call, int count, uint64_t seed) {
  const int64_t rows = count_rows(call);
  std::vector<Chunk> chunks(std::min<int64_t>(count, rows));
  std::vector<int64_t> sizes;
  for (Chunk& chunk : chunks) {
    const bool takes_extra = std::ssize(sizes) < rows % std::ssize(chunks);
    sizes.push_back(chunk.rows = (rows / std::ssize(chunks)) + (takes_extra ? 1 : 0));
  }
  for (const Input& input : call.inputs) {
    const std::vector<at::Tensor> views = input.dim
                                              ? input.tensor.split_with_sizes(sizes, *input.dim)
                                              : std::vector(chunks.size(), input.tensor);
    for (size_t i = 0; i < chunks.size(); ++i) {
      chunks[i].views.push_back(views[i]);
      chunks[i].arguments.push_back(input.dim || i == 0 ? densified(views[i])
                                                        : chunks[0].arguments.back());
    }
  }
  assign_seeds(chunks, seed);
  return chunks;
}

void assign_seeds(std::vector<Chunk>& chunks, uint64_t seed) {
  for (size_t i = 0; i < chunks.size(); ++i) chunks[i].seed = dispatch::mix_seed(seed, i);
}

std::vector<graph::NamedTensor> named_arguments(const Call& call,
                                                const std::vector<at::Tensor>& tensors) {
  std::vector<graph::NamedTensor> arguments;
  arguments.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    arguments.push_back({.name = call.inputs[arguments.size()].name, .tensor = tensor});
  }
  return arguments;
}

std::vector<at::Tensor> first_rows(const Call& call, int64_t rows) {
  std::vector<at::Tensor> arguments;
  arguments.reserve(call.inputs.size());
  for (const Input& input : call.inputs) {
    arguments.push_back(
        densified(input.dim ? input.tensor.narrow(*input.dim, 0, rows) : input.tensor));
  }
  return arguments;
}

}  // namespace headrace::pipeline
