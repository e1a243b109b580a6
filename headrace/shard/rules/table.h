// The operator table. Each file of this folder adds one family.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

#include "headrace/shard/call.h"

namespace headrace::shard {

using Planner = std::function<Plan(const ShardedCall&)>;

/// By the names of ATen's operators. An entry serves all overloads and the in-place form, unless
/// there is one for `name.overload` or `name_`.
class Table {
 public:
  void add(std::initializer_list<std::string_view> names, const Planner& planner);
  /// For operators that a dimension rule describes in full.
  void add(std::initializer_list<std::string_view> names, std::string_view rule);

  /// Null if it has none.
  [[nodiscard]] const Planner* find(const ShardedCall& call) const;

 private:
  std::map<std::string, Planner, std::less<>> planners_;
};

void add_assembly(Table& table);
void add_attention(Table& table);
void add_convolutions(Table& table);
void add_creation(Table& table);
void add_experts(Table& table);
void add_indexing(Table& table);
void add_linear_algebra(Table& table);
void add_losses(Table& table);
void add_normalization(Table& table);
void add_optimizers(Table& table);
void add_pointwise(Table& table);
void add_matmuls(Table& table);
void add_queries(Table& table);
void add_recurrent(Table& table);
void add_reductions(Table& table);
void add_views(Table& table);

// Families that are known by their schemas and tags.
Plan plan_foreach(const ShardedCall& call);
Plan plan_pointwise(const ShardedCall& call);
Plan plan_random(const ShardedCall& call);
Plan plan_unknown_view(const ShardedCall& call);

/// Finds the operator's plan, and keeps none.
Plan plan_for(const ShardedCall& call);

/// The rule by which the call can run on parts of its operands, with a term for each tensor that
/// is there and is no Python number. Nothing if it has none.
std::optional<Recipe> describe(const Operator& op, Stack arguments);

// Those parts of it that sharded tensors have no use for.
void describe_creation(const ShardedCall& call);
void describe_random(const ShardedCall& call);

/// A plan that computes the results from other operators on sharded tensors.
Plan composed(std::function<Stack(const Invocation&)> results);

/// Whether a pending sum of the operand may pass through an operator that is linear in it.
bool keeps_sums(const ShardedCall& call, size_t operand);

/// Scales the first result by the share of those labels' indices that this rank holds, so that
/// local means add up to the whole one.
void weigh_by_share(Recipe& recipe, const Labels& labels, const Sizes& sizes);

/// In float32 if it is in a shorter float.
at::Tensor widened(const at::Tensor& tensor);

/// A tensor with that geometry and no data, on which PyTorch can work out a view.
at::Tensor probe_of(const Spec& spec, c10::ScalarType dtype, c10::Device device = c10::kCPU);

}  // namespace headrace::shard
