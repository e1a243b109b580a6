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

const Input& first_of(const std::string& caller, const std::vector<Input>& inputs) {
  const auto found = std::ranges::find_if(inputs, &std::optional<int64_t>::has_value, &Input::dim);
  if (found == inputs.end()) {
    fail<ArgumentError>(caller, ": there is no tensor to split into micro-batches. Pass one ",
                        "with a batch dimension, and leave it out of chunk_spec.");
  }
  return *found;
}

void check_same_rows(const Call& call, const std::vector<Input>& inputs, bool only_given) {
  const Input* first = nullptr;
  for (const Input& input : inputs) {
    if (!input.dim || (only_given && !input.is_given)) continue;
    if (first == nullptr) first = &input;
    const int64_t rows = first->tensor.size(*first->dim);
    if (input.tensor.size(*input.dim) == rows) continue;
    fail<ArgumentError>(call.name, ": argument \"", input.name, "\" has ",
                        counted(input.tensor.size(*input.dim), "row"), " but \"", first->name,
                        "\" has ", rows, ", so they cannot be split alike.\n",
                        unbatched_hint(input));
  }
}

at::Tensor densified(const at::Tensor& tensor) {
  return !dispatch::is_plain(tensor) || tensor.is_non_overlapping_and_dense() ? tensor
                                                                              : tensor.contiguous();
}

Chunk with_whole_inputs(Chunk chunk, const std::vector<Input>& inputs) {
  for (const Input& input : inputs) {
    chunk.views.push_back(input.tensor);
    chunk.arguments.push_back(densified(input.tensor));
  }
  return chunk;
}

}  // namespace

const Input& first_split(const Call& call) { return first_of(call.name, call.inputs); }

std::vector<Input> batch_inputs(const Call& call) {
  std::vector<Input> inputs = call.inputs;
  for (Input& input : inputs) {
    if (!input.dim) continue;
    if (!dispatch::is_plain(input.tensor)) {
      fail<ArgumentError>(call.name, ": argument \"", input.name, "\" is a sparse, nested, ",
                          "quantized or subclassed tensor. Pass a plain dense one.");
    }
    const int64_t dims = input.tensor.dim();
    if (*input.dim >= dims || *input.dim < -dims) {
      fail<ArgumentError>(call.name, ": argument \"", input.name, "\" has ",
                          counted(dims, "dimension"), ", so it cannot be split along dimension ",
                          *input.dim, ".\n", unbatched_hint(input));
    }
    input.dim = (*input.dim + dims) % dims;
  }
  check_same_rows(call, inputs, /*only_given=*/true);
  return inputs;
}

int64_t count_rows(const std::string& caller, const std::vector<Input>& inputs) {
  const Input& first = first_of(caller, inputs);
  const int64_t rows = first.tensor.size(*first.dim);
  if (rows == 0) {
    fail<ArgumentError>(caller, ": argument \"", first.name,
                        "\" has no rows. Skip empty batches, on all ranks.");
  }
  return rows;
}

std::vector<int64_t> even_rows(int64_t rows, int64_t count) {
  count = std::min(count, rows);
  std::vector<int64_t> sizes(count, rows / count);
  std::fill_n(sizes.begin(), rows % count, (rows / count) + 1);
  return sizes;
}

Chunk whole_chunk(const std::string& caller, const std::vector<Input>& inputs, uint64_t seed) {
  return with_whole_inputs({.rows = count_rows(caller, inputs), .seed = seed}, inputs);
}

std::vector<Chunk> split(const std::vector<Input>& inputs, const std::vector<int64_t>& rows,
                         uint64_t seed) {
  std::vector<Chunk> chunks;
  chunks.reserve(rows.size());
  for (const int64_t each : rows) chunks.push_back({.rows = each});
  for (const Input& input : inputs) {
    const std::vector<at::Tensor> views = input.dim
                                              ? input.tensor.split_with_sizes(rows, *input.dim)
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

std::vector<Chunk> split(const Call& call, int count, uint64_t seed) {
  if (call.is_whole) return split(call.inputs, {1}, seed);
  const std::vector<Input> inputs = batch_inputs(call);
  const int64_t rows = count_rows(call.name, inputs);
  check_same_rows(call, inputs, /*only_given=*/false);
  return split(inputs, even_rows(rows, count), seed);
}

std::vector<Chunk> chunks_of_batches(const Call& call, uint64_t seed) {
  std::vector<Chunk> chunks;
  chunks.reserve(call.batches.size());
  for (const Call* batch : call.batches)
    chunks.push_back(with_whole_inputs({.rows = 1, .call = batch}, batch->inputs));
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
