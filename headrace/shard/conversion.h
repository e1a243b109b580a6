// Differentiable passages between layouts, and between sharded tensors and their shards.
#pragma once

#include <memory>

#include "headrace/shard/local_shard.h"

namespace headrace::shard {

/// A copy of a plain or sharded tensor, laid out so.
at::Tensor copy_as(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                   const SpecPointer& spec);

/// This rank's shard of such a copy, as a plain tensor. The spec has nothing pending.
at::Tensor shard_as(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                    const SpecPointer& spec);

/// A sharded tensor with `local` for its shard, over the same memory if that has the spec's dense
/// strides. It has no history.
at::Tensor over_shard(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                      const SpecPointer& spec);

/// The inverse of `shard_as`. It is differentiable.
at::Tensor from_shard(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                      const SpecPointer& spec);

/// How the gradient of such a tensor is laid out: dense, with nothing pending.
SpecPointer gradient_spec(Grid& grid, const Spec& spec);

}  // namespace headrace::shard
