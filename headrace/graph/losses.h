// What single operators say about how a loss reduces the batch, whether captured or run eagerly.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::graph {

enum class ReductionKind : std::uint8_t { unknown, mean, sum, other };

/// How a scalar comes about, as far as its operators show. It is `scale` times the reduction.
template <class Count>
struct Reducing {
  ReductionKind kind = ReductionKind::unknown;
  bool is_declared = false;  // by the `reduction` argument of a PyTorch loss
  std::optional<double> scale;
  int64_t elements = 0;  // that the last operator reduces
  /// It adds a term that no row of the batch affects, such as a penalty on the weights.
  bool has_fixed_term = false;
  /// If it is a mean cross-entropy, or the sum of a (sum, count): what it is a mean over.
  std::optional<Count> count;
  /// Otherwise, the counts of the means among its terms, where those depend on the batch.
  std::vector<Count> mixed_counts;
};

using Counted = Reducing<double>;

/// A PyTorch loss that reduces to one number, as the model called it.
template <class Tensor>
struct LossCall {
  ReductionKind kind = ReductionKind::mean;
  // If it is a mean cross-entropy or negative log-likelihood over class indices:
  std::optional<Tensor> target;
  std::optional<Tensor> class_weights;
  int64_t ignore_index = 0;
};

std::optional<LossCall<at::Tensor>> as_loss_call(const Operator& op, const Stack& arguments);

/// What a call with a target is a mean over.
at::Tensor count_targets(const LossCall<at::Tensor>& loss);

ReductionKind kind_of(const Operator& op);

/// Whether a sum of its result may be a mean.
bool may_average(const Operator& op);

/// On one number, whether it gives a constant multiple of it. `factor_of` says which, from
/// its second argument, unless that is 1 or -1.
bool scales(const Operator& op);
std::optional<double> factor_of(const Operator& op, const c10::IValue& number);

/// Throws `ArgumentError` unless they are a differentiable loss, or a sum and a count.
void check_loss(const Tensors& outputs);

}  // namespace headrace::graph
