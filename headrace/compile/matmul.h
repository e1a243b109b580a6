// Steps that multiply matrices: by `linalg/` where that is quicker, and otherwise by ATen.
#pragma once

#include <memory>

#include "headrace/compile/step.h"

namespace headrace::compile {

/// `aten::mm`, or the product that an `addmm_` adds, as something that can write anywhere. The
/// result may be float32 where the operands are in half precision.
class Matmul {
 public:
  static bool is(const graph::Node& node);
  /// Whether it adds a product to the whole of a value.
  static bool is_added(const graph::Graph& graph, const graph::Node& node);

  /// `target` is a view of the tensors that it will be given. With `is_verbatim`, ATen does it all.
  Matmul(const graph::Node& node, graph::TensorType target, bool is_verbatim = false);

  void run(Machine& machine, const at::Tensor& tensor, bool accumulates) const;

 private:
  [[nodiscard]] bool suits_routines() const;

  const graph::Ref& left_;
  const graph::Ref& right_;
  graph::TensorType target_;
  bool suits_routines_;
};

/// Writes to a buffer from the arena.
std::unique_ptr<Step> make_matmul(const graph::Graph& graph, const graph::Node& node,
                                  bool is_verbatim);

}  // namespace headrace::compile
