// The loops in which pointwise operators visit their elements: their outputs' memory order.
//
// A nest is the set of its loops' inner element counts, so that [2, 128, 64] is {1, 64, 8192,
// 16384}. Operators that see one buffer under different shapes can share a nest if the union of
// their sets still has each count dividing the next.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "headrace/compile/expression.h"

namespace headrace::compile {

class LoopNest {
 public:
  /// The fewest loops along which each of the operator's inputs has a fixed stride.
  explicit LoopNest(const Pointwise& code);

  [[nodiscard]] std::optional<LoopNest> joined(const LoopNest& other) const;

  /// Outermost first, and never empty.
  [[nodiscard]] std::vector<int64_t> sizes() const;
  /// Along each loop, for an input of an operator whose nest this one includes.
  [[nodiscard]] std::vector<int64_t> strides(const graph::TensorType& input,
                                             const graph::TensorType& output) const;

 private:
  std::set<int64_t> counts_;
};

/// Whether an operator reads element i of the input's buffer to make element i of its output's.
bool reads_in_step(const graph::TensorType& input, const graph::TensorType& output);

}  // namespace headrace::compile
