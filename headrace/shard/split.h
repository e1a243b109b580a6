// A micro-batch is a shard along one more axis, which is spread over time. This is the geometry of
// that axis: which elements of a buffer, and of each view of it, belong to which micro-batch.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::shard {

using graph::TensorType;

/// Consecutive ranges, one for each micro-batch. Some may be empty.
struct Axis {
  std::vector<int64_t> starts;  // and then the end
  /// If set, each micro-batch's elements are in the order that this sort gives them there. The
  /// whole tensor's are in another, so it can be neither sliced nor joined.
  graph::NodeId order = graph::kNoNode;

  [[nodiscard]] size_t parts() const { return starts.size() - 1; }
  [[nodiscard]] int64_t total() const { return starts.back(); }
  [[nodiscard]] int64_t count(size_t part) const { return starts[part + 1] - starts[part]; }
  [[nodiscard]] double share(size_t part) const {
    return static_cast<double>(count(part)) / static_cast<double>(total());
  }

  auto operator<=>(const Axis&) const = default;
};

/// A dimension's indices, or a buffer's bytes, as blocks of the axis times `inner`.
struct Split {
  const Axis* axis = nullptr;
  int64_t inner = 1;

  explicit operator bool() const { return axis != nullptr; }
  [[nodiscard]] int64_t period() const { return axis->total() * inner; }
  [[nodiscard]] int64_t start(size_t part) const { return axis->starts[part] * inner; }
  /// Of a multiple of the period.
  [[nodiscard]] int64_t local(int64_t size, size_t part) const {
    return size / axis->total() * axis->count(part);
  }
  [[nodiscard]] bool is_sorted() const { return axis->order != graph::kNoNode; }

  auto operator<=>(const Split&) const = default;
};

/// Owns the axes, so that equal splits compare equal.
class Axes {
 public:
  /// None if the counts are all 0.
  Split of_counts(const std::vector<int64_t>& counts);
  /// Into ranges that differ by at most one.
  Split even(int64_t size, size_t parts);
  /// The same ranges, of a dimension that has one period, as that node sorts it.
  Split sorted(Split split, graph::NodeId node);
  /// And back.
  Split unsorted(Split split);

  [[nodiscard]] const std::set<Axis>& all() const { return axes_; }

 private:
  std::set<Axis> axes_;
};

/// The dimension of a view along which its buffer is split.
struct SplitDim {
  int64_t dim = -1;
  Split split;
  bool is_range = false;  // it has only some of the rows

  explicit operator bool() const { return dim >= 0; }
};

/// None if the view spreads the axis over several dimensions, or takes elements across it.
SplitDim split_dim(const TensorType& view, Split buffer, Axes& axes);

/// The micro-batch that has all of the view's elements, if one has.
std::optional<size_t> part_holding(const TensorType& view, Split buffer);

/// How many of 0, `step`, 2 `step`... are less than `bound`, among the first `count`.
int64_t count_before(int64_t bound, int64_t step, int64_t count);

/// The split of a buffer under which `view` is split so, if the whole buffer can be.
Split buffer_split(const TensorType& buffer, const TensorType& view, const SplitDim& wanted,
                   Axes& axes);

/// The view of one micro-batch's buffer. With no `dim`, that one holds all of it.
TensorType local_type(const TensorType& view, Split buffer, const SplitDim& dim, size_t part);

/// One micro-batch's indices of a dimension. Differentiable.
at::Tensor part_of(const at::Tensor& whole, const SplitDim& dim, size_t part);

/// Writes them.
void set_part(const at::Tensor& whole, const SplitDim& dim, size_t part,
              const at::Tensor& contents);

}  // namespace headrace::shard
