// A call as a rule sees it, the first time that an operator meets these layouts.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/layout/propagation.h"
#include "headrace/shard/local_shard.h"

namespace headrace::shard {

using layout::kWhole;
using layout::Labels;

/// The call of an operator on this rank's shards.
struct LocalCall : Invocation {
  /// Of each label, how many indices this rank holds and which comes first.
  const std::map<char, layout::Range>& ranges;

  void run() const { op.callBoxed(stack); }
};

/// In place of a result's labels: only the operator's own backward pass can read it.
inline constexpr std::string_view kAuxiliary = "?";

/// A dimension rule, and what else it takes to run the operator on shards.
struct Recipe : layout::Rule {
  /// False if the operands do not fit the rule. They are then gathered.
  bool fits = true;
  /// Of each result's dimensions in memory. By default it is contiguous.
  std::vector<Order> orders;
  /// Arguments that state the sizes of dimensions with these labels.
  std::vector<std::pair<std::string, Labels>> size_arguments;
  /// Whether the kernel takes empty shards, and any strides. Otherwise a shard that had to be cut
  /// is made dense, and a rank with an empty one runs it only to learn its results' types.
  bool accepts_anything = false;
  /// The first result is divided by the sizes of these labels, as a mean is.
  Labels averaged;
  /// In place of `LocalCall::run`.
  std::function<void(const LocalCall&)> kernel;
};

/// A place for a tensor among the arguments.
struct Slot {
  size_t argument = 0;
  std::optional<size_t> item;  // in a list
  at::Tensor tensor;           // undefined if absent
  SpecPointer spec;            // null if absent
  bool is_written = false;
};

/// A plan may depend on all that this shows, except on the values of tensors. Of a floating-point
/// number or a scalar it may know only whether that is zero or finite.
class ShardedCall : public Invocation {
 public:
  explicit ShardedCall(const Invocation& invocation);

  /// Otherwise it has no grid and asks only for the rule, by which micro-batches are split. Then
  /// nothing is divided or replicated, and `plan` gives no plan but notes its recipe.
  [[nodiscard]] bool is_across_ranks() const { return grid != nullptr; }
  [[nodiscard]] const std::optional<Recipe>& noted_recipe() const { return noted_; }

  /// Without the namespace, as in `add_`.
  [[nodiscard]] std::string_view name() const;

  /// Operands are numbered by their slots.
  [[nodiscard]] const std::vector<Slot>& slots() const { return slots_; }
  [[nodiscard]] size_t operand(std::string_view argument) const;
  [[nodiscard]] const Spec& spec(size_t operand = 0) const { return *slots_.at(operand).spec; }
  [[nodiscard]] const Sizes& sizes(size_t operand = 0) const { return spec(operand).sizes; }
  [[nodiscard]] size_t dims(size_t operand = 0) const { return sizes(operand).size(); }
  /// A label for each dimension of the operand.
  [[nodiscard]] Labels labels(size_t operand = 0) const {
    return layout::numbered_labels(dims(operand));
  }

  /// An argument that names a dimension among `count`, or a list of them. None, an empty list and
  /// no such argument name all.
  [[nodiscard]] size_t dim(std::string_view argument, size_t count) const;
  [[nodiscard]] Sizes dim_list(std::string_view argument, size_t count) const;

  [[nodiscard]] bool is_divided(size_t operand, const Sizes& dims) const;
  [[nodiscard]] bool is_replicated() const;

  [[nodiscard]] Recipe recipe(std::string_view rule) const;
  /// Every operand has `...`, and so have that many results.
  [[nodiscard]] Recipe broadcasting(size_t results) const;

  [[nodiscard]] std::vector<layout::Operand> operands() const;

  /// Derives the layouts. If the recipe does not fit, as `gathering`.
  [[nodiscard]] Plan plan(const Recipe& recipe) const;
  [[nodiscard]] Plan plan(const Recipe& recipe, const layout::Solution& solution) const;
  /// Every rank runs the operator on the whole tensors.
  [[nodiscard]] Plan gathering() const { return plan(Recipe()); }

 private:
  std::vector<Slot> slots_;
  mutable std::optional<Recipe> noted_;
};

/// `labels` for a tensor that broadcasts to `target`, which has them.
Labels broadcast_labels(const Labels& labels, const Sizes& target, const Sizes& sizes);

/// Labels by the names of the arguments. The others are whole.
Recipe by_names(const ShardedCall& call, const std::map<std::string_view, Labels>& labels);

/// With those dimensions whole.
Labels with_whole(Labels labels, const Sizes& dims);

}  // namespace headrace::shard
