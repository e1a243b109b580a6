// What single operators say about how a loss reduces the batch, whether captured or run eagerly.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::graph {

enum class ReductionKind : std::uint8_t { unknown, mean, sum, other };

/// `scale` times one reduction of the batch.
struct LossTerm {
  ReductionKind kind = ReductionKind::unknown;
  bool is_declared = false;  // by the `reduction` argument of a PyTorch loss
  std::optional<double> scale;
  int64_t elements = 0;  // that the operator reduces

  bool operator==(const LossTerm&) const = default;
};

/// How a scalar comes about, as far as its operators show.
template <class Count>
struct Reducing {
  std::vector<LossTerm> terms;  // that it adds up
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

/// For the result of a PyTorch loss, which its own operators show as `seen`.
template <class Count>
Reducing<Count> declared(ReductionKind kind, const std::optional<Reducing<Count>>& seen) {
  const int64_t elements = seen && !seen->terms.empty() ? seen->terms[0].elements : 0;
  return {.terms = {{.kind = kind, .is_declared = true, .elements = elements}}};
}

/// Whether a sum of its result may be a mean.
bool may_average(const Operator& op);

/// An operand, as `follow_reduction` sees it.
template <class Count>
struct ReducedOperand {
  int64_t elements = 0;
  const Reducing<Count>* reduced = nullptr;  // if it comes from a reduction of the batch
  bool is_fixed = false;                     // computed from weights alone
  bool may_hold_means = false;
};

/// How an operator's result comes about, if it is a scalar that reduces the batch or if it carries
/// counts on. `second` is its second argument, and `divisor` gives its second operand as a count.
/// For counts that are `double` or `Ref`.
template <class Count>
std::optional<Reducing<Count>> follow_reduction(const Operator& op,
                                                const std::vector<ReducedOperand<Count>>& operands,
                                                const c10::IValue& second, bool gives_scalar,
                                                c10::function_ref<Count()> divisor);

/// Throws `ArgumentError` unless they are a differentiable loss, or a sum and a count.
void check_loss(const Tensors& outputs);

}  // namespace headrace::graph
