// Runs eager layers on the whole batch in little memory, to see that they call what micro-batches
// do.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>

#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/graph/graph.h"
#include "headrace/graph/shapes.h"

namespace headrace::pipeline {

// What a stage's layers have called, in a form that is the same for any number of rows unless they
// count them.

/// Of the Python numbers among its arguments, which sizes and dimensions are not. 0 if it has none.
uint64_t digest_numbers(const graph::Operator& op, const graph::Stack& arguments);

/// Whether an index or another setting equals `rows`, or a size does that is not the first.
bool mentions_rows(const graph::Operator& op, const graph::Stack& arguments, int64_t rows);

/// Of the operators as the layers call them, and not of those that PyTorch makes them of, which
/// depend on the sizes. It holds their settings, and where each operand has come from.
class CallDigest {
 public:
  /// `state` holds the identities of the parameters and buffers.
  explicit CallDigest(const std::unordered_set<const void*>& state) : state_(state) {}

  void add_input(const at::Tensor& tensor);
  /// A call that `is_optional`, since a cache may stand in for it, counts only if its result is
  /// used.
  void add_call(const graph::Operator& op, const graph::Stack& arguments,
                const graph::Stack& results, bool is_optional);
  void add_output(const at::Tensor& tensor);

  [[nodiscard]] uint64_t value() const { return digest_; }

 private:
  [[nodiscard]] uint64_t origin_of(const at::Tensor& tensor) const;
  void set_origin(const at::Tensor& tensor, uint64_t origin);

  const std::unordered_set<const void*>& state_;
  std::unordered_map<const void*, std::pair<dispatch::WeakTensor, uint64_t>> origins_;
  uint64_t digest_ = 1;
};

// Lets eager layers run on the whole batch in little memory, where only what they call matters.

/// Autograd saves nothing for an operator with a large result.
class LargeResults {
 public:
  /// Unless it `computes` them, they are phantoms, as is all that is computed from one.
  explicit LargeResults(bool computes) : computes_(computes) {}

  /// For an operator on the rows of the batch, or any while it `is_casting`. `run` computes it, and
  /// `proceed` does so with the operators inside it observed.
  void observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed run,
               dispatch::Proceed proceed);
  /// Whether autocast is running an operator, which it calls again with the casts of its operands.
  [[nodiscard]] bool is_casting() const { return is_casting_; }

  [[nodiscard]] bool has_made_phantoms() const { return has_made_phantoms_; }

 private:
  graph::Stack make_phantoms(const graph::Shapes& shapes, const graph::Tensors& operands);

  bool computes_;
  bool is_casting_ = false;
  bool has_made_phantoms_ = false;
};

/// If it is a phantom.
void fill_with_zeros(const at::Tensor& tensor);

}  // namespace headrace::pipeline
