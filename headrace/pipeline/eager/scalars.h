// Follows how the scalars of an eager stage reduce the batch, as `graph/reductions.h` does for a
// captured one.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "headrace/graph/losses.h"

namespace headrace::pipeline {

/// Whether a tracker may look at an operator with these arguments. torch.compile's stand-ins and
/// tensor subclasses answer even a question about their shape with an operator.
bool computes_plainly(const dispatch::Stack& stack);

class ScalarTracker {
 public:
  /// Has `proceed` call the operator.
  void observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);

  /// Nothing for a tensor that comes from no reduction.
  [[nodiscard]] std::optional<graph::Counted> find(const at::Tensor& tensor) const;
  void assign(const at::Tensor& tensor, graph::Counted reduced);

 private:
  struct Entry {
    c10::Storage storage;  // keeps its address from being reused
    graph::Counted reduced;
  };

  void note_loss(const graph::LossCall<at::Tensor>& loss, const at::Tensor& result);
  void note_operator(const graph::Operator& op, const graph::Tensors& operands,
                     const c10::IValue& second, const at::Tensor& result);
  [[nodiscard]] bool is_fixed(const at::Tensor& tensor) const;

  std::unordered_map<const void*, Entry> entries_;  // these three by storage, so views are covered
  std::unordered_set<const void*> fixed_;           // computed from weights alone
  const void* averaged_ = nullptr;                  // the last result that may hold means
};

}  // namespace headrace::pipeline
