// What a stage's layers have called, in a form that is the same for any number of rows unless they
// count them.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/graph.h"

namespace headrace::pipeline {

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

}  // namespace headrace::pipeline
