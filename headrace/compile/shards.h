// A graph knows only plain tensors. So sharded ones enter it as this rank's shards, and its outputs
// are put together again.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "headrace/compile/function.h"
#include "headrace/dispatch/linked_outputs.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::compile {

/// The `structure` of a result of `run_on_shards`.
struct Assembly {
  /// Null for an output that is plain.
  std::vector<std::shared_ptr<const dispatch::Distribution>> outputs;
  std::vector<dispatch::OutputLink> links;
  /// Of a sharded tensor that draws random numbers, if one does.
  std::shared_ptr<const dispatch::Distribution> random;
  std::shared_ptr<const void> structure;  // the function's own

  /// What the function returns, from this rank's shards of it.
  [[nodiscard]] graph::Result restore(std::vector<at::Tensor> local_shards) const;
};

/// The call with shards for its sharded inputs and state, through which their gradients flow, and
/// with their layouts in its texts. Nothing if it has none. Its subject is not to be run.
std::optional<FunctionCall> with_shards(const FunctionCall& call);

/// `call.subject.run`, for a capture, from and to shards.
graph::Result run_on_shards(const FunctionCall& call, const std::vector<at::Tensor>& local_shards);

}  // namespace headrace::compile
