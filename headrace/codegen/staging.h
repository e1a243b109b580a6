// When each value of a loop is computed: once per launch, once per row, or in which pass over a
// row.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

/// Each list holds instructions, in an order in which they can be computed.
struct Pass {
  std::vector<int> row_values;  // before it starts
  std::vector<int> loads;
  std::vector<int> recalled;  // kept by an earlier pass
  std::vector<int> element_values;
  std::vector<int> reductions;
};

/// A value that depends on a reduction waits for the next pass. Elements are stored in the last.
struct Staging {
  std::vector<int> launch_values;
  std::vector<Pass> passes;  // at least one
  std::vector<int> last_row_values;
  /// The costly values that several passes need. Cheap ones are computed again.
  std::vector<int> kept;
};

/// Of a verified loop. Throws `ArgumentError` if a broadcast output varies along the row.
Staging stage(const Loop& loop, bool keeps_costly = true);

/// What one call of the loop's `KernelFunction` needs for the values that it keeps.
std::int64_t scratch_bytes(const Loop& loop, std::span<const std::int64_t> sizes);

}  // namespace headrace::codegen
