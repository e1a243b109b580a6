// One rank's share of a sharded tensor. Its functions are called below autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "headrace/dispatch/sharded.h"
#include "headrace/shard/grid.h"
#include "headrace/shard/identity.h"

namespace headrace::shard {

/// How a rank takes its shard of a view from its shard of the viewed tensor.
struct LocalView {
  Layout input;  // which that tensor must have for it
  std::function<at::Tensor(const at::Tensor&)> take;
};

/// A view for which data must move holds no elements. It fetches them from its parent when it is
/// read and sends them back when it is written, so it aliases its base as any other view does.
class LocalShard final : public dispatch::Payload {
 public:
  /// Null for a plain tensor.
  static LocalShard* of(const at::Tensor& tensor) {
    return static_cast<LocalShard*>(dispatch::payload_of(tensor));
  }

  /// A sharded tensor over `local`, whose strides must follow the spec's. It `is_exposed` if
  /// anything else can write to that memory.
  static at::Tensor wrap(std::shared_ptr<Grid> grid, SpecPointer spec, at::Tensor local,
                         bool is_exposed = false);

  /// A view of `base`, taken from `parent`: the base's own shard, or its root.
  static at::Tensor view(const at::Tensor& base, LocalShard& parent, SpecPointer spec,
                         caffe2::TypeMeta dtype, std::shared_ptr<const LocalView> view,
                         bool is_free);

  LocalShard(std::shared_ptr<Grid> grid, SpecPointer spec)
      : grid_(std::move(grid)), spec_(std::move(spec)) {}

  [[nodiscard]] const std::shared_ptr<Grid>& grid() const { return grid_; }
  [[nodiscard]] const SpecPointer& spec() const { return spec_; }
  [[nodiscard]] const Layout& layout() const { return spec_->layout; }
  /// Undefined for a view that holds no elements.
  [[nodiscard]] const at::Tensor& stored() const { return local_; }
  /// The tensor that this is a view of, or else itself.
  [[nodiscard]] LocalShard& root() { return root_ ? *root_ : *this; }
  [[nodiscard]] const LocalShard& root() const { return root_ ? *root_ : *this; }

  /// Writes do not change it. Views of one tensor differ by where they start.
  [[nodiscard]] Identity identity() const {
    return root().identity_ + (static_cast<uint64_t>(spec_->offset) << 8U);
  }
  void identify_if_blank(Identity identity) {
    if (identity_ == kBlank) identity_ = identity;
  }

  /// The caller must not write to what these return.
  [[nodiscard]] at::Tensor read() const { return local_.defined() ? local_ : fetch(); }
  [[nodiscard]] at::Tensor read_as(const Layout& layout) const;
  /// `value` is this rank's shard, under `layout`, of the new contents. The caller is done with it.
  void write(const at::Tensor& value, const Layout& layout) const;
  /// Call after writing to `stored()`.
  void note_write() const { ++root().writes_; }

  /// The shard for a user, who may write to it at any time.
  [[nodiscard]] at::Tensor expose(const at::Tensor& tensor) const;
  /// Throws if a user has written to a shard that was only a copy.
  void check_exposed_copies() const {
    if (!root().exposed_copies_.empty()) root().review_exposed_copies();
  }

  void call(const Operator& op, Stack& stack) const override;
  [[nodiscard]] std::shared_ptr<const dispatch::Distribution> distribution() const override;
  [[nodiscard]] at::Tensor local_shard(const at::Tensor& tensor) const override;
  [[nodiscard]] at::Tensor gather(const at::Tensor& tensor) const override;
  [[nodiscard]] at::Tensor lay_out(const at::Tensor& gradient) const override;
  [[nodiscard]] bool holds_elements() const override { return local_.defined(); }
  [[nodiscard]] const at::Tensor& memory() const override { return root().local_; }

 private:
  /// What communication gave, kept until the next write so that a second use needs none.
  struct Memo {
    Layout layout;
    at::Tensor local;
    uint64_t writes = 0;
  };

  /// A copy that a user has. A write through `.data` shows in its bytes, and not in its version.
  struct ExposedCopy {
    c10::VariableVersion version;
    at::Tensor bytes;
    at::Tensor original_bytes;
  };

  [[nodiscard]] at::Tensor fetch() const;
  [[nodiscard]] bool may_remember() const;
  [[nodiscard]] at::Tensor remembered(std::unique_ptr<Memo>& memo, const Layout& layout,
                                      c10::function_ref<at::Tensor()> compute) const;
  void write_to_parent(const at::Tensor& own) const;
  void review_exposed_copies() const;

  std::shared_ptr<Grid> grid_;
  SpecPointer spec_;
  at::Tensor local_;
  c10::intrusive_ptr<LocalShard> root_;
  // Of a view that holds no elements.
  c10::intrusive_ptr<LocalShard> parent_;
  std::shared_ptr<const LocalView> view_;
  mutable std::unique_ptr<Memo> fetched_;
  mutable std::unique_ptr<Memo> reduced_;
  // Of a root.
  Identity identity_ = kAnonymous;
  mutable uint64_t writes_ = 0;
  mutable bool is_exposed_ = false;
  mutable std::vector<ExposedCopy> exposed_copies_;
};

inline Identity identity_of(const at::Tensor& tensor) {
  const LocalShard* local_shard = LocalShard::of(tensor);
  return local_shard != nullptr ? local_shard->identity() : kAnonymous;
}

/// `local` itself if it has the spec's dense strides, and else a copy that has.
at::Tensor densely(at::Tensor local, const Spec& spec);

/// Such a copy in any case.
at::Tensor dense_copy(const at::Tensor& local, const Spec& spec);

/// A plain tensor counts as replicated.
SpecPointer spec_of(const at::Tensor& tensor, Grid& grid);

/// This rank's shard of a plain or sharded tensor under a layout, not to be written.
at::Tensor read_as(const at::Tensor& tensor, Grid& grid, const Layout& layout);

/// Throws `ArgumentError` unless the shard is on that grid.
void check_same_mesh(std::string_view caller, const Grid& grid, const LocalShard& local_shard);

}  // namespace headrace::shard
