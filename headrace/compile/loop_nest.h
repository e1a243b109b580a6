// The loops of one kernel, and where they stand in the space of each operator that it computes.
//
// Loops start as the dimensions of one operator. Another may see the same buffer under another
// shape, which splits a loop, or make it of pieces, which cuts one into segments.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/compile/formulas.h"

namespace headrace::compile {

/// Loop k moves `steps[k]` at a time along dimension `dims[k]` of a space, or not at all.
struct LoopMap {
  c10::DimVector first;  // the point at which the loops start
  c10::DimVector dims;
  c10::DimVector steps;

  /// A walk over the space, as one over the loops.
  [[nodiscard]] Walk follow(const Walk& walk) const;
  bool operator==(const LoopMap&) const = default;
};

class LoopNest {
 public:
  /// Outermost first: loops whose rows are summed column by column, the others, and a row's own.
  enum class Role : std::uint8_t { summed, plain, row };

  /// The formula's space in the order of its memory. A row is its reduced dimensions or, if it has
  /// none, the innermost loop.
  explicit LoopNest(const Formula& anchor);

  [[nodiscard]] size_t depth() const { return loops_.size(); }
  [[nodiscard]] Role role(size_t loop) const;
  [[nodiscard]] int64_t count(Role role) const;
  [[nodiscard]] int64_t points() const;

  [[nodiscard]] size_t segments() const { return cuts_.size() + 1; }
  /// Restricts the loops to one segment, for all that follows.
  void enter(size_t segment) { segment_ = segment; }
  [[nodiscard]] c10::DimVector sizes() const;

  /// Counts 0, 1, 2... through the loops outside a row, those inside it, or both.
  [[nodiscard]] Walk flat(bool outside, bool inside) const;
  [[nodiscard]] bool moves_within_row(const LoopMap& placement) const;

  /// These three fail either for good or after refining the loops, and then all must start over.
  /// Inverts `layout`, the dense strides of a buffer in a space, on a walk through that buffer.
  std::optional<LoopMap> locate(const Walk& walk, c10::IntArrayRef sizes, c10::IntArrayRef layout);
  /// Which of the formula's pieces the loops are in.
  std::optional<size_t> piece(const Formula& formula, const LoopMap& placement);
  /// Notes that columns are summed along the loops that `walk` ignores. All sums must agree.
  bool sum_into(const Walk& walk);
  /// Since the last call.
  bool was_refined();

 private:
  struct Loop {
    int64_t size = 1;
    Role role = Role::plain;
  };

  [[nodiscard]] int64_t start(size_t loop) const;
  [[nodiscard]] int64_t length(size_t loop) const;
  [[nodiscard]] int64_t last_along(const LoopMap& placement, int64_t dim) const;
  void split(size_t loop, int64_t inner);
  void cut(size_t loop, int64_t at);

  c10::SmallVector<Loop, 6> loops_;
  bool reduces_rows_;
  bool sums_columns_ = false;
  size_t cut_loop_ = 0;
  std::vector<int64_t> cuts_;
  size_t segment_ = 0;
  bool was_refined_ = false;
};

}  // namespace headrace::compile
