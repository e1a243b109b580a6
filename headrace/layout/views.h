// View rules: each output dimension of an operator, in terms of its input's dimensions.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/layout/layout.h"

namespace headrace::views {

using Sizes = std::vector<int64_t>;

/// Make one as any of the six kinds below, which add nothing to it.
struct Dim {
  enum class Kind : std::uint8_t { input_dim, singleton, broadcast, repeat, flatten, split };

  Kind kind = Kind::singleton;
  std::vector<Dim> inputs;
  int64_t number = 0;  // the constructor's `input_dim`, `dim_size`, `times` or `split_id`
  Sizes group_shape;

  bool operator==(const Dim&) const = default;
};

struct InputDim : Dim {
  explicit InputDim(int64_t input_dim) : Dim{Kind::input_dim, {}, input_dim} {}
};

/// A new dimension of size 1.
struct Singleton : Dim {};

struct Broadcast : Dim {
  Broadcast(Dim dim, int64_t dim_size) : Dim{Kind::broadcast, {std::move(dim)}, dim_size} {}
};

struct Repeat : Dim {
  Repeat(Dim input_dim, int64_t times) : Dim{Kind::repeat, {std::move(input_dim)}, times} {}
};

struct Flatten : Dim {
  explicit Flatten(std::vector<Dim> input_dims) : Dim{Kind::flatten, std::move(input_dims)} {}
};

/// Member `split_id` of the dimensions that `input_dim` unflattens to.
struct Split : Dim {
  Split(Dim input_dim, Sizes group_shape, int64_t split_id)
      : Dim{Kind::split, {std::move(input_dim)}, split_id, std::move(group_shape)} {}
};

using DimMap = std::vector<Dim>;

/// A reshape: dimensions are grouped from the left until both sides' products agree. Those of size
/// 1 drop out. One size may be -1. Throws `ArgumentError` for an impossible shape.
DimMap view_groups(const Sizes& from_shape, Sizes to_shape);

/// `arguments` are the operator's own, with a number as a list of one. Throws `ArgumentError` for
/// those that it would refuse, and for an operator that has no view rule.
DimMap dim_map(std::string_view op_name, const Sizes& shape,
               const std::vector<Sizes>& arguments = {});

std::ostream& operator<<(std::ostream& out, const Dim& dim);

}  // namespace headrace::views

namespace headrace::layout {

// Carries a layout through a view.

struct ViewLayouts {
  /// The nearest to the input's under which each rank's view of its own shard is its shard of the
  /// view. If it is the input's, the view needs no communication.
  Layout input;
  Layout output;
};

/// `sizes` are the view's. A dimension that the map leaves out is made whole.
ViewLayouts follow_view(const Layout& input, const views::DimMap& map, const Sizes& sizes);

/// For `length` indices of `dim`, from `start` on in steps of `step`.
ViewLayouts follow_slice(const Layout& input, size_t dim, int64_t start, int64_t length,
                         int64_t step);

}  // namespace headrace::layout
