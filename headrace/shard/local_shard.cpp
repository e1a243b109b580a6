#include "headrace/shard/local_shard.h"

#include <algorithm>
#include <utility>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::shard {

at::Tensor LocalShard::wrap(std::shared_ptr<Grid> grid, SpecPointer spec, at::Tensor local,
                            bool is_exposed) {
  auto local_shard = c10::make_intrusive<LocalShard>(std::move(grid), std::move(spec));
  local_shard->local_ = std::move(local);
  local_shard->is_exposed_ = is_exposed;
  local_shard->identity_ = IdentityScope::current();
  const LocalShard& made = *local_shard;
  return dispatch::make_sharded(std::move(local_shard), made.spec_->geometry(), made.local_.dtype(),
                                made.local_.device());
}

at::Tensor LocalShard::view(const at::Tensor& base, LocalShard& parent, SpecPointer spec,
                            caffe2::TypeMeta dtype, std::shared_ptr<const LocalView> view,
                            bool is_free) {
  auto local_shard = c10::make_intrusive<LocalShard>(parent.grid_, std::move(spec));
  local_shard->root_ = c10::intrusive_ptr<LocalShard>::reclaim_copy(&parent.root());
  if (is_free && parent.local_.defined()) {
    local_shard->local_ = view->take(parent.local_);
  } else {
    local_shard->parent_ = c10::intrusive_ptr<LocalShard>::reclaim_copy(&parent);
    local_shard->view_ = std::move(view);
  }
  const dispatch::Geometry geometry = local_shard->spec_->geometry();
  at::Tensor view_of_base =
      dispatch::make_sharded(std::move(local_shard), geometry, dtype, base.device(), base);
  if (base.is_conj() && view_of_base.is_complex()) view_of_base._set_conj(true);
  return view_of_base;
}

// Nothing may pass between a capture and the tensors outside it.
bool LocalShard::may_remember() const {
  return !root().is_exposed_ &&
         (dispatch::current_handler() == nullptr || dispatch::is_phantom(memory()));
}

at::Tensor LocalShard::remembered(std::unique_ptr<Memo>& memo, const Layout& layout,
                                  c10::function_ref<at::Tensor()> compute) const {
  if (!may_remember()) return compute();
  if (!memo || memo->writes != root().writes_ || memo->layout != layout) {
    memo = std::make_unique<Memo>(layout, compute(), root().writes_);
  }
  return memo->local;
}

at::Tensor LocalShard::fetch() const {
  return remembered(fetched_, layout(),
                    [&] { return view_->take(parent_->read_as(view_->input)); });
}

at::Tensor LocalShard::read_as(const Layout& layout) const {
  const IdentityScope scope(identity());
  const auto move = [&] { return grid_->move(read(), spec_->layout, layout, spec_->order); };
  const bool reduces = (spec_->layout.pending & ~layout.pending) != 0;
  return reduces ? remembered(reduced_, layout, move) : move();
}

void LocalShard::write(const at::Tensor& value, const Layout& layout) const {
  // Stale copies of an element would overwrite the new one.
  if (dispatch::may_repeat_elements(spec_->sizes, spec_->strides)) {
    fail("A write that moves data cannot go through a sharded view whose elements overlap, of ",
         "shape [", join(spec_->sizes), "] and strides [", join(spec_->strides),
         "]. Write to a slice of its base, or to a clone().");
  }
  const at::Tensor own = grid_->move(value, layout, spec_->layout, spec_->order);
  if (local_.defined()) {
    local_.copy_(own);
    note_write();
  } else {
    write_to_parent(own);
  }
  if ((spec_->layout.pending & ~layout.pending) != 0 && may_remember()) {
    reduced_ = std::make_unique<Memo>(layout, value, root().writes_);
  }
}

// It passes over parents that overlap themselves, as far as no data moves between them.
void LocalShard::write_to_parent(const at::Tensor& own) const {
  std::vector<const LocalView*> views{view_.get()};
  const LocalShard* target = parent_.get();
  while (target->parent_ && views.back()->input == target->layout() &&
         dispatch::may_repeat_elements(target->spec_->sizes, target->spec_->strides)) {
    views.push_back(target->view_.get());
    target = target->parent_.get();
  }
  const Layout& layout = views.back()->input;
  const at::Tensor whole = target->read_as(layout).clone();
  at::Tensor place = whole;
  for (; !views.empty(); views.pop_back()) place = views.back()->take(place);
  place.copy_(own);
  target->write(whole, layout);
}

at::Tensor LocalShard::expose(const at::Tensor& tensor) const {
  check_exposed_copies();
  if (local_.defined()) {
    root().is_exposed_ = true;
    at::Tensor alias = dispatch::tensor_over(local_.storage(), dispatch::TensorType::of(local_));
    dispatch::share_version(alias, tensor);
    return alias;
  }
  const at::Tensor copy = dense_copy(fetch(), *spec_);
  // An inference tensor would not count its writes.
  const c10::InferenceMode counting(false);
  at::Tensor exposed = dispatch::tensor_over(copy.storage(), dispatch::TensorType::of(copy));
  ExposedCopy& entry =
      root().exposed_copies_.emplace_back(exposed.unsafeGetTensorImpl()->version_counter());
  if (dispatch::current_handler() == nullptr && !copy.is_meta()) {
    entry.bytes = dispatch::bytes_of(copy);
    entry.original_bytes = entry.bytes.clone();
  }
  return exposed;
}

void LocalShard::review_exposed_copies() const {
  const dispatch::Bypass bypass;
  const bool is_written =
      std::erase_if(exposed_copies_, [](const ExposedCopy& exposed) {
        return exposed.version.current_version() != 0 ||
               (exposed.bytes.defined() && !exposed.bytes.equal(exposed.original_bytes));
      }) > 0;
  std::erase_if(exposed_copies_, [](const ExposedCopy& exposed) {
    return exposed.version.unique() &&
           (!exposed.bytes.defined() || exposed.bytes.storage().unique());
  });
  if (!is_written) return;
  fail("A write to the local shard of a view did not reach its base, ",
       describe(layout(), grid_->shape()), ", since that view moves data and its shard is a copy. ",
       "Write to the sharded view itself, or clone the shard first.");
}

at::Tensor densely(at::Tensor local, const Spec& spec) {
  const bool fits = layout::same_strides(spec.local_sizes, local.strides(), spec.local_strides);
  return fits ? std::move(local) : dense_copy(local, spec);
}

at::Tensor dense_copy(const at::Tensor& local, const Spec& spec) {
  return local.new_empty_strided(spec.local_sizes, spec.local_strides).copy_(local);
}

SpecPointer spec_of(const at::Tensor& tensor, Grid& grid) {
  if (const LocalShard* local_shard = LocalShard::of(tensor)) return local_shard->spec();
  const Layout whole = Layout::replicated(tensor.sizes().vec());
  if (tensor.layout() == c10::kStrided) return grid.spec(whole, tensor.strides().vec(), 0);
  return grid.dense_spec(whole, layout::row_major(tensor.dim()));
}

at::Tensor read_as(const at::Tensor& tensor, Grid& grid, const Layout& layout) {
  if (const LocalShard* local_shard = LocalShard::of(tensor)) return local_shard->read_as(layout);
  const SpecPointer spec = spec_of(tensor, grid);
  return grid.move(tensor, spec->layout, layout, spec->order);
}

void check_same_mesh(std::string_view caller, const Grid& grid, const LocalShard& local_shard) {
  if (local_shard.grid().get() == &grid) return;
  fail<ArgumentError>(caller, ": its tensors are on different meshes, ", grid.describe(), " and ",
                      local_shard.grid()->describe(),
                      ". Put them on one, or pass to_local of one.");
}

}  // namespace headrace::shard
