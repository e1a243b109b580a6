// What an operator returns, learnt by running its real kernel on stand-ins. Meta kernels will not
// do: many exist only in Python, and their strides differ from the real ones.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::graph {

/// An operator's operands are its tensors, in order, less undefined ones and wrapped numbers.
bool is_operand(const at::Tensor& tensor);
Tensors operands_of(const Stack& arguments);

struct Returned {
  std::optional<TensorType> type;  // nothing for an undefined tensor
  /// The operand whose memory it shares. Its offset then counts from that operand's.
  std::optional<size_t> alias;
  bool is_operand = false;  // that very tensor, as an in-place operator returns it
};

struct Shapes {
  Stack returns;                     // with `placeholder()` for each tensor
  std::vector<Returned> tensors;     // those tensors, in order
  std::vector<TensorType> operands;  // afterwards, since `out=` may resize one
  bool drew_numbers = false;  // from the default generator, though its schema does not say so
};

using SharedShapes = std::shared_ptr<const Shapes>;

/// Gives an operand's real contents, or an undefined tensor where they cannot be had.
using Contents = c10::function_ref<at::Tensor(const at::Tensor&)>;

/// Runs the operator on zeros, at small sizes where it can, and remembers the result. If it
/// rejects zeros, tries again as `shapes_from_contents` does.
SharedShapes shapes_from_types(const Operator& op, const Stack& arguments, Contents contents);

/// In a `DryRun`, whether the operator is too large to be run for its shapes.
bool is_too_large(const Operator& op, const Stack& arguments);

/// Runs the operator on the contents that can be had, and on ones for the rest.
SharedShapes shapes_from_contents(const Operator& op, const Stack& arguments, Contents contents);

// A call at small sizes, each of which stands for one of the real ones. It spares the time and the
// memory of a real run, which a whole batch's logits may not find, and serves every length.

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
