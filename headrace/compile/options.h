// What `compile` can be told. Python takes the same as keywords.
#pragma once

#include <optional>
#include <string>

namespace headrace {

struct CompileOptions {
  /// What the forward pass saves for the backward pass. "min-cut": the fewest bytes from which
  /// fused kernels can compute the rest again. "save-all": what autograd's formulas read.
  std::string partition = "min-cut";
  /// From 0 to 1, the share of min-cut's bytes to save. Costlier operators are then computed again
  /// too, cheapest first.
  std::optional<double> memory_budget;
  /// Promises that the code does the same for the same shapes, so that it need not run in each
  /// call.
  bool is_static = false;
};

}  // namespace headrace
