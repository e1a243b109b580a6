// Takes a function's aliases out of its graph, so that autograd sees them as it would have: the
// outputs that are arguments or views of each other, and the writes that carry a gradient.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::compile {

/// The `structure` of a capture of `run_without_aliases`.
struct Aliases {
  enum class Base : std::uint8_t { argument, state, output };

  struct Returned {
    Base base = Base::output;
    size_t index = 0;
    std::optional<graph::TensorType> view;  // its offset counts from the base's first element
  };

  std::vector<Returned> returned;
  /// By argument, the graph's output that is to be copied to it under autograd, if one is.
  std::vector<std::optional<size_t>> written;
  std::shared_ptr<const void> structure;  // the function's own

  /// What the function returns, from the graph's outputs.
  [[nodiscard]] graph::Tensors restore(const graph::Tensors& arguments,
                                       const std::vector<graph::NamedTensor>& state,
                                       const graph::Tensors& outputs) const;
};

/// `subject.run`, for a capture. Throws `CaptureError` if it changes an argument's shape or
/// storage.
graph::Result run_without_aliases(const graph::Subject& subject, const graph::Tensors& arguments);

}  // namespace headrace::compile
