// Writes several operators' formulas as one kernel, if that can be done and wins.
//
// Each value that must be stored is computed from the kernel's inputs, through the index maps of
// the operators between them. A concatenation cuts the loops into segments. Those of one length
// share a launch, so the two halves of a rotation are one pass over memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "headrace/compile/launch.h"

namespace headrace::compile {

struct KernelPlan {
  struct Stored {
    graph::ValueId value = graph::kBlank;
    bool sums_columns = false;
    double divisor = 1;
  };

  std::vector<Launch> launches;
  std::vector<Stored> stored;
  /// How many terms each column sum has. The loops over them are a launch's outermost.
  int64_t terms = 1;
};

/// Stores only the results for which `is_needed` holds.
std::optional<KernelPlan> plan_kernel(const graph::Graph& graph,
                                      std::span<const Formula* const> formulas,
                                      c10::function_ref<bool(graph::ValueId)> is_needed);

}  // namespace headrace::compile
