// Factorisations and solvers: by batch, with each matrix whole.
#include <algorithm>

#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// They take an empty batch, and not the zeros that would stand in for its pivots.
Plan by_matrix(const ShardedCall& call, std::string_view rule) {
  Recipe recipe = call.recipe(rule);
  recipe.accepts_anything = true;
  return call.plan(recipe);
}

// Its right-hand side may be a batch of vectors, or one matrix for all.
Plan plan_solve(const ShardedCall& call) {
  Sizes batch = call.sizes(0);
  batch.pop_back();
  if (call.sizes(1) == batch) return by_matrix(call, "...__,..._->..._,...__,..._,...");
  const bool is_alike = call.dims(1) == call.dims(0) &&
                        std::equal(batch.begin(), batch.end() - 1, call.sizes(1).begin());
  return is_alike ? by_matrix(call, "...__,...__->...__,...__,..._,...") : call.gathering();
}

// Without its vectors, a factorisation returns empty tensors in their place.
bool has_vectors(const ShardedCall& call) {
  if (call.has("mode")) return call["mode"].toStringRef() != "r";
  return call[call.has("compute_v") ? "compute_v" : "compute_uv"].toBool();
}

}  // namespace

void add_linear_algebra(Table& table) {
  const auto always = [](std::string_view rule) -> Planner {
    return [rule](const ShardedCall& call) { return by_matrix(call, rule); };
  };
  const auto with_vectors = [](std::string_view rule) -> Planner {
    return [rule](const ShardedCall& call) {
      return has_vectors(call) ? by_matrix(call, rule) : call.gathering();
    };
  };
  table.add({"linalg_matrix_exp", "cholesky_inverse"}, always("...__->...__"));
  table.add({"linalg_inv_ex", "linalg_cholesky_ex"}, always("...__->...__,..."));
  table.add({"linalg_lu_factor_ex"}, always("...__->...__,..._,..."));
  table.add({"_linalg_det"}, always("...__->...,...__,..._"));
  table.add({"_linalg_slogdet"}, always("...__->...,...,...__,..._"));
  table.add({"linalg_solve_triangular", "cholesky_solve"}, always("...__,...__->...__"));
  table.add({"linalg_lu_solve"}, always("...__,..._,...__->...__"));
  table.add({"_linalg_solve_ex"}, plan_solve);
  table.add({"_linalg_eigh"}, with_vectors("...__->..._,...__"));
  table.add({"_linalg_svd"}, with_vectors("...__->...__,..._,...__"));
  table.add({"linalg_qr"}, with_vectors("...__->...__,...__"));
  // So that all ranks raise.
  table.add({"_linalg_check_errors"}, [](const ShardedCall& call) { return call.gathering(); });
}

}  // namespace headrace::shard
