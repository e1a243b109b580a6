// The one algorithm that derives layouts from a dimension rule.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "headrace/layout/layout.h"
#include "headrace/layout/rule.h"

namespace headrace::layout {

struct Operand {
  std::optional<Layout> layout;  // nothing if it is absent
  bool is_written = false;
};

/// With its operands in these layouts, an operator can run on each rank's shards.
struct Solution {
  std::map<char, Division> labels;
  std::vector<std::optional<Layout>> operands;
  /// A dimension that has no operand's label is undivided, with a size of `kUnknownSize`.
  std::vector<Layout> results;
};

inline constexpr int64_t kUnknownSize = -1;

/// Tries each operand as the one whose cuts come first, and takes the solution that communicates
/// least. A written operand always comes first. Nothing if the shapes break the rule.
std::optional<Solution> propagate(const Rule& rule, const std::vector<Operand>& operands,
                                  const MeshShape& mesh);

}  // namespace headrace::layout
