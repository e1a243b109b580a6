// A call at small sizes, each of which stands for one of the real ones. It spares the time and the
// memory of a real run, which a whole batch's logits may not find, and serves every length.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "headrace/graph/shapes.h"

namespace headrace::graph {

class Miniature {
 public:
  /// Nothing if the call is small, or the operator's results may not follow its sizes so simply.
  static std::optional<Miniature> of(const Operator& op, const Stack& arguments);

  /// With phantoms for the operands.
  [[nodiscard]] const Stack& arguments() const { return arguments_; }
  /// What the real call returns. Nothing if that is a view.
  [[nodiscard]] std::optional<Shapes> enlarge(Shapes shapes) const;

 private:
  Stack arguments_;
  std::vector<TensorType> operands_;
  std::map<int64_t, int64_t> real_sizes_;  // by the small ones
};

}  // namespace headrace::graph
