// Gathers or reduce-scatters several tensors in one collective, through one flat buffer.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/compile/arena.h"

namespace headrace::runtime {

/// A dense tensor of which each rank has a shard, as `Tensor::chunk` cuts it along `dim`.
struct Chunked {
  dispatch::TensorType whole;
  int64_t dim = 0;

  /// That rank's part of a tensor of this shape.
  [[nodiscard]] at::Tensor shard_in(const at::Tensor& tensor, int rank, int ranks) const;
};

/// A row for each rank, with its shard of each tensor, padded to the largest. Hold a `Bypass`.
class FlatBuffer {
 public:
  /// If `lone` is defined, it is the only tensor, and may serve as the buffer.
  FlatBuffer(std::vector<Chunked> tensors, int ranks, compile::Arena& arena,
             const at::Tensor& lone = {});

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }
  [[nodiscard]] at::Tensor shard(size_t tensor, int rank) const;
  /// From a whole tensor, or zeros for an undefined one.
  void write(size_t tensor, const at::Tensor& whole) const;
  [[nodiscard]] at::Tensor read(size_t tensor) const;

 private:
  [[nodiscard]] at::Tensor chunks(size_t tensor) const;
  /// Whether the rows, one after the other, are the only tensor.
  [[nodiscard]] bool is_whole() const;
  void pair_blocks(size_t tensor, const at::Tensor& whole,
                   c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit) const;

  std::vector<Chunked> tensors_;
  int64_t ranks_;
  compile::Arena* arena_;
  std::vector<int64_t> offsets_;
  int64_t row_bytes_ = 0;
  at::Tensor bytes_;
};

/// These two issue the collective when they are made.
class AllGather {
 public:
  /// The `shards` are cast to the dtypes of the `tensors`.
  AllGather(const comm::Communicator& peers, std::vector<Chunked> tensors,
            const std::vector<at::Tensor>& shards, compile::Arena& arena);

  void wait();
  /// A whole tensor, once it has come.
  at::Tensor read(size_t tensor);

 private:
  const comm::Communicator& peers_;
  FlatBuffer buffer_;
  comm::Request request_;
};

class ReduceScatter {
 public:
  /// The `terms` have one dtype, and it may overwrite them. An undefined one counts as zeros.
  ReduceScatter(const comm::Communicator& peers, const std::vector<Chunked>& tensors,
                std::vector<at::Tensor> terms, compile::Arena& arena);

  /// This rank's shard of a sum, once it has come.
  at::Tensor read(size_t tensor);

 private:
  const comm::Communicator& peers_;
  FlatBuffer buffer_;
  comm::Request request_;
};

}  // namespace headrace::runtime
