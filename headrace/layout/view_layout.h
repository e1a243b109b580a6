// Carries a layout through a view.
#pragma once

#include "headrace/layout/layout.h"
#include "headrace/layout/views.h"

namespace headrace::layout {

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
