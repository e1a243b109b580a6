// What a tensor is along one axis of a mesh, in the terms that users give and get.
#pragma once

#include <compare>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <variant>
#include <vector>

namespace headrace {

/// Every rank holds the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

/// The dimension is cut as by `Tensor::chunk`. Axes that name one dimension cut it in their order.
struct Shard {
  int64_t dim = 0;

  bool operator==(const Shard&) const = default;
};

/// The tensor is the "sum", "avg", "product", "min" or "max" of what the ranks hold.
struct Partial {
  std::string op = "sum";

  bool operator==(const Partial&) const = default;
};

/// Views `dim` as `factors`, and cuts the one at `index`.
struct FactorCut {
  int64_t dim = 0;
  std::vector<int64_t> factors;
  int64_t index = 0;
  /// A rank takes chunk `coordinate / stride % ways`. No ways means the whole axis.
  int ways = 0;
  int stride = 1;
  /// Of the cuts of one factor, those of lower order come first, and then those of earlier axes.
  int order = 0;

  bool operator==(const FactorCut&) const = default;
};

/// An axis that cuts an inner factor of a dimension, or whose parts do different things.
struct FactorShard {
  std::vector<FactorCut> cuts;

  bool operator==(const FactorShard&) const = default;
};

using Placement = std::variant<Replicate, Shard, Partial, FactorShard>;

/// One for each axis of the mesh.
using Placements = std::vector<Placement>;

/// `Shard(0)`, `Replicate()`, `Partial(sum)` or `FactorShard(dim 0 as [3, 8*])`.
std::ostream& operator<<(std::ostream& out, const Placement& placement);
std::ostream& operator<<(std::ostream& out, const Placements& placements);

}  // namespace headrace
