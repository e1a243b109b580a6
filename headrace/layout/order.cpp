#include "headrace/layout/order.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>

namespace headrace::layout {

Order row_major(size_t dims) {
  Order order(dims);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order order_of(std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  Order order = row_major(sizes.size());
  Order places;
  std::ranges::copy_if(order, std::back_inserter(places),
                       [&](int64_t dim) { return sizes[dim] > 1 && strides[dim] != 0; });
  Order sorted = places;
  std::ranges::stable_sort(sorted, std::greater(), [&](int64_t dim) { return strides[dim]; });
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

std::vector<int64_t> dense_strides(std::span<const int64_t> sizes, const Order& order) {
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(sizes[order[i]], 1);
  }
  return strides;
}

bool same_strides(std::span<const int64_t> sizes, std::span<const int64_t> left,
                  std::span<const int64_t> right) {
  bool same = true;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return true;
    same &= sizes[dim] == 1 || left[dim] == right[dim];
  }
  return same;
}

}  // namespace headrace::layout
