// The order of a tensor's dimensions in memory, which its shards share with the whole.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace headrace::layout {

/// Dimensions, outermost first.
using Order = std::vector<int64_t>;

Order row_major(size_t dims);

/// By falling stride. A dimension of size 1 or stride 0 keeps its place.
Order order_of(std::span<const int64_t> sizes, std::span<const int64_t> strides);

std::vector<int64_t> dense_strides(std::span<const int64_t> sizes, const Order& order);

/// Whether the two lists of strides lead to the same elements.
bool same_strides(std::span<const int64_t> sizes, std::span<const int64_t> left,
                  std::span<const int64_t> right);

}  // namespace headrace::layout
