// Differentiable passages between layouts, and between sharded tensors and their pieces.
#pragma once

#include <memory>

#include "headrace/shard/piece.h"

namespace headrace::shard {

/// A copy of a plain or sharded tensor, laid out so.
at::Tensor copy_as(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                   const SpecPointer& spec);

/// This rank's piece of such a copy, as a plain tensor. The spec has nothing pending.
at::Tensor piece_as(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                    const SpecPointer& spec);

/// A sharded tensor with `local` for its piece, over the same memory if that has the spec's dense
/// strides. It has no history.
at::Tensor over_piece(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                      const SpecPointer& spec);

/// The inverse of `piece_as`. It is differentiable.
at::Tensor from_piece(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                      const SpecPointer& spec);

/// How the gradient of such a tensor is laid out: dense, with nothing pending.
SpecPointer gradient_spec(Grid& grid, const Spec& spec);

}  // namespace headrace::shard
