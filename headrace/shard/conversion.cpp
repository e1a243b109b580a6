#include "headrace/shard/conversion.h"

#include <utility>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/shard/agreement.h"

namespace headrace::shard {
namespace {

using dispatch::attach_pullback;

at::Tensor fresh_shard(const at::Tensor& tensor, Grid& grid, const Spec& spec) {
  const dispatch::BelowAutograd below;
  if (const LocalShard* local_shard = LocalShard::of(tensor)) {
    check_same_mesh("backward", grid, *local_shard);
    local_shard->check_exposed_copies();
  }
  at::Tensor local = read_as(tensor, grid, spec.layout);
  return dispatch::is_sole_owner(local) && local.numel() * local.element_size() ==
                                               static_cast<int64_t>(local.storage().nbytes())
             ? densely(std::move(local), spec)
             : dense_copy(local, spec);
}

at::Tensor alias_of(const at::Tensor& local) {
  return dispatch::tensor_over(local.storage(), dispatch::TensorType::of(local));
}

at::Tensor exposed(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                   const SpecPointer& spec) {
  at::Tensor tensor = LocalShard::wrap(grid, spec, alias_of(local), /*is_exposed=*/true);
  if (LocalShard::of(tensor)->stored().is_conj()) tensor._set_conj(true);
  dispatch::share_version(tensor, local);
  return tensor;
}

class GridDistribution final : public dispatch::Distribution {
 public:
  GridDistribution(std::shared_ptr<Grid> grid, SpecPointer spec)
      : grid_(std::move(grid)), spec_(std::move(spec)) {}

  [[nodiscard]] at::Tensor assemble(const at::Tensor& local_shard) const override {
    at::Tensor tensor = exposed(local_shard, grid_, spec_);
    attach_pullback("AssembleBackward", local_shard, tensor,
                    [grid = grid_, spec = spec_](const at::Tensor& gradient) {
                      return shard_as(gradient, grid, gradient_spec(*grid, *spec));
                    });
    return tensor;
  }

  [[nodiscard]] std::string key() const override { return concat(spec_->id, ';'); }
  [[nodiscard]] const void* mesh() const override { return grid_.get(); }

  [[nodiscard]] uint64_t draw_seed() const override {
    uint64_t seed = 0;
    draw_together(*grid_, "a compiled function", dispatch::default_generator(),
                  [&](const at::Generator& generator) { seed = dispatch::draw(generator); });
    return seed;
  }

  void expect_replicated(const at::Tensor& plain) const override {
    grid_->rank()->plain_operands.note(plain, kAnonymous, "a compiled function");
  }

 private:
  std::shared_ptr<Grid> grid_;
  SpecPointer spec_;
};

}  // namespace

SpecPointer gradient_spec(Grid& grid, const Spec& spec) {
  return grid.dense_spec(spec.layout.with_pending(0), spec.order);
}

at::Tensor copy_as(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                   const SpecPointer& spec) {
  const IdentityScope scope(identity_of(tensor));
  at::Tensor copy = LocalShard::wrap(grid, spec, fresh_shard(tensor, *grid, *spec));
  const LocalShard* local_shard = LocalShard::of(tensor);
  const SpecPointer before =
      local_shard != nullptr ? gradient_spec(*grid, *local_shard->spec()) : nullptr;
  attach_pullback("RedistributeBackward", tensor, copy, [grid, before](const at::Tensor& gradient) {
    return before ? copy_as(gradient, grid, before) : gradient;
  });
  return copy;
}

at::Tensor shard_as(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                    const SpecPointer& spec) {
  at::Tensor local = fresh_shard(tensor, *grid, *spec);
  attach_pullback("LocalShardBackward", tensor, local, [grid, spec](const at::Tensor& gradient) {
    return from_shard(gradient, grid, spec);
  });
  return local;
}

at::Tensor over_shard(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                      const SpecPointer& spec) {
  const dispatch::BelowAutograd below;
  return exposed(densely(local, *spec), grid, spec);
}

at::Tensor from_shard(const at::Tensor& local, const std::shared_ptr<Grid>& grid,
                      const SpecPointer& spec) {
  if (const LocalShard* local_shard = LocalShard::of(local))
    return from_shard(local_shard->gather(local), grid, spec);
  // Autograd may keep a gradient and add to it in place, and cannot tell who else has its memory.
  at::Tensor tensor = LocalShard::wrap(grid, spec, [&] {
    const dispatch::BelowAutograd below;
    return dispatch::is_sole_owner(local) ? densely(alias_of(local), *spec)
                                          : dense_copy(local, *spec);
  }());
  attach_pullback("AssembleBackward", local, tensor, [grid, spec](const at::Tensor& gradient) {
    return shard_as(gradient, grid, gradient_spec(*grid, *spec));
  });
  return tensor;
}

std::shared_ptr<const dispatch::Distribution> LocalShard::distribution() const {
  return std::make_shared<GridDistribution>(grid_, local_.defined()
                                                       ? grid_->spec(layout(), spec_->strides, 0)
                                                       : grid_->dense_spec(layout(), spec_->order));
}

at::Tensor LocalShard::local_shard(const at::Tensor& tensor) const {
  at::Tensor local = [&] {
    const dispatch::BelowAutograd below;
    return expose(tensor);
  }();
  attach_pullback("LocalShardBackward", tensor, local,
                  [grid = grid_, spec = spec_](const at::Tensor& gradient) {
                    return from_shard(gradient, grid, gradient_spec(*grid, *spec));
                  });
  return local;
}

at::Tensor LocalShard::gather(const at::Tensor& tensor) const {
  return shard_as(tensor, grid_, grid_->dense_spec(Layout::replicated(spec_->sizes), spec_->order));
}

at::Tensor LocalShard::lay_out(const at::Tensor& gradient) const {
  const SpecPointer spec = gradient_spec(*grid_, *spec_);
  const LocalShard* given = of(gradient);
  const bool fits = given != nullptr && given->grid_ == grid_ && given->local_.defined() &&
                    given->layout() == spec->layout;
  return fits ? gradient : copy_as(gradient, grid_, spec);
}

}  // namespace headrace::shard
