#include "headrace/compile/loop_nest.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "headrace/compile/operands.h"

namespace headrace::compile {
namespace {

constexpr size_t kMostCuts = 7;

// The dimension that a step of `stride` through a dense buffer moves along, or -1.
int64_t dim_moved(int64_t stride, c10::IntArrayRef sizes, c10::IntArrayRef layout) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (layout[d] > 0 && layout[d] <= stride && stride < layout[d] * sizes[d]) {
      return stride % layout[d] == 0 ? static_cast<int64_t>(d) : -1;
    }
  }
  return -1;
}

}  // namespace

Walk LoopMap::follow(const Walk& walk) const {
  Walk followed{.value = walk.value, .offset = walk.offset, .strides = steps};
  for (size_t d = 0; d < first.size(); ++d) followed.offset += first[d] * walk.strides[d];
  for (size_t k = 0; k < dims.size(); ++k) {
    if (dims[k] >= 0) followed.strides[k] *= walk.strides[dims[k]];
  }
  return followed;
}

LoopNest::LoopNest(const Formula& anchor) : reduces_rows_(anchor.reduced.any()) {
  c10::DimVector dims = repeated(anchor.sizes.size(), 0);
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, std::greater(), [&](int64_t d) { return anchor.order[d]; });
  for (const int64_t d : dims) {
    if (anchor.sizes[d] > 1)
      loops_.push_back({anchor.sizes[d], anchor.reduced[d] ? Role::row : Role::plain});
  }
  if (loops_.empty()) loops_.emplace_back();
}

LoopNest::Role LoopNest::role(size_t loop) const {
  return loop + 1 == depth() ? Role::row : loops_[loop].role;
}

int64_t LoopNest::count(Role role) const {
  int64_t product = 1;
  for (size_t k = 0; k < depth(); ++k) product *= this->role(k) == role ? loops_[k].size : 1;
  return product;
}

int64_t LoopNest::points() const {
  return count(Role::summed) * count(Role::plain) * count(Role::row);
}

int64_t LoopNest::start(size_t loop) const {
  return loop == cut_loop_ && segment_ > 0 ? cuts_[segment_ - 1] : 0;
}

int64_t LoopNest::length(size_t loop) const {
  const bool ends_early = loop == cut_loop_ && segment_ < cuts_.size();
  return (ends_early ? cuts_[segment_] : loops_[loop].size) - start(loop);
}

c10::DimVector LoopNest::sizes() const {
  c10::DimVector sizes;
  for (size_t k = 0; k < depth(); ++k) sizes.push_back(length(k));
  return sizes;
}

Walk LoopNest::flat(bool outside, bool inside) const {
  Walk walk{.strides = c10::DimVector(depth(), 0)};
  int64_t stride = 1;
  for (size_t k = depth(); k-- > 0;) {
    if (!(role(k) == Role::row ? inside : outside)) continue;
    walk.offset += start(k) * stride;
    walk.strides[k] = length(k) > 1 ? stride : 0;
    stride *= loops_[k].size;
  }
  return walk;
}

bool LoopNest::moves_within_row(const LoopMap& placement) const {
  for (size_t k = 0; k < depth(); ++k) {
    if (role(k) == Role::row && placement.dims[k] >= 0) return true;
  }
  return false;
}

int64_t LoopNest::last_along(const LoopMap& placement, int64_t dim) const {
  int64_t last = placement.first[dim];
  for (size_t k = 0; k < depth(); ++k) {
    if (placement.dims[k] == dim) last += placement.steps[k] * (length(k) - 1);
  }
  return last;
}

std::optional<LoopMap> LoopNest::locate(const Walk& walk, c10::IntArrayRef sizes,
                                        c10::IntArrayRef layout) {
  LoopMap placement{.dims = repeated(depth(), -1), .steps = repeated(depth(), 0)};
  for (size_t d = 0; d < sizes.size(); ++d) {
    placement.first.push_back(layout[d] > 0 ? walk.offset / layout[d] % sizes[d] : 0);
  }
  for (size_t k = 0; k < depth(); ++k) {
    if (walk.strides[k] == 0) continue;
    const int64_t d = dim_moved(walk.strides[k], sizes, layout);
    if (d < 0) return std::nullopt;
    const int64_t step = walk.strides[k] / layout[d];
    if (step * (length(k) - 1) >= sizes[d]) {
      if (sizes[d] % step == 0) split(k, sizes[d] / step);
      return std::nullopt;
    }
    placement.dims[k] = d;
    placement.steps[k] = step;
  }
  for (int64_t d = 0; d < std::ssize(sizes); ++d) {
    if (last_along(placement, d) >= sizes[d]) return std::nullopt;
  }
  return placement;
}

std::optional<size_t> LoopNest::piece(const Formula& formula, const LoopMap& placement) {
  if (formula.bounds.empty()) return 0;
  const int64_t first = placement.first[formula.joined];
  const auto* const end = std::ranges::upper_bound(formula.bounds, first);
  if (end == formula.bounds.end() || last_along(placement, formula.joined) < *end) {
    return end - formula.bounds.begin();
  }
  size_t widest = 0;
  int64_t step = 0;
  for (size_t k = 0; k < depth(); ++k) {
    if (placement.dims[k] != formula.joined || placement.steps[k] < step) continue;
    widest = k;
    step = placement.steps[k];
  }
  cut(widest, (*end - first + step - 1) / step);
  return std::nullopt;
}

bool LoopNest::sum_into(const Walk& walk) {
  const bool is_first = !std::exchange(sums_columns_, true);
  for (size_t k = 0; k < depth(); ++k) {
    const bool is_summed = walk.strides[k] == 0 && loops_[k].size > 1;
    if (is_summed && is_first && role(k) == Role::plain) loops_[k].role = Role::summed;
    if (is_summed != (role(k) == Role::summed)) return false;
  }
  return true;
}

bool LoopNest::was_refined() { return std::exchange(was_refined_, false); }

void LoopNest::split(size_t loop, int64_t inner) {
  const Loop whole = loops_[loop];
  if (inner <= 1 || inner >= whole.size || whole.size % inner != 0) return;
  loops_[loop].size = inner;
  loops_.insert(loops_.begin() + loop, {whole.size / inner, whole.role});
  cuts_.clear();
  segment_ = 0;
  was_refined_ = true;
}

// A sum must stay in one piece.
void LoopNest::cut(size_t loop, int64_t at) {
  const bool is_summed = role(loop) == Role::summed || (role(loop) == Role::row && reduces_rows_);
  if (is_summed || at >= length(loop) || cuts_.size() == kMostCuts ||
      (!cuts_.empty() && loop != cut_loop_))
    return;
  const int64_t place = start(loop) + at;
  cuts_.insert(std::ranges::upper_bound(cuts_, place), place);
  cut_loop_ = loop;
  segment_ = 0;
  was_refined_ = true;
}

}  // namespace headrace::compile
