#include "headrace/shard/split.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace headrace::shard {
namespace {

std::vector<int64_t> counts_of(Split split) {
  std::vector<int64_t> counts(split.axis->parts());
  for (size_t part = 0; part < counts.size(); ++part)
    counts[part] = split.axis->count(part) * split.inner;
  return counts;
}

std::vector<int64_t> starts_of(const std::vector<int64_t>& counts, int64_t unit) {
  std::vector<int64_t> starts{0};
  for (const int64_t count : counts) starts.push_back(starts.back() + (count / unit));
  return starts;
}

// How far the view's other dimensions reach, but for those that step by whole periods.
int64_t reach_of(const TensorType& view, int64_t dim, int64_t period) {
  int64_t reach = 0;
  for (int64_t other = 0; other < view.dim(); ++other) {
    if (other != dim && view.strides[other] % period != 0)
      reach += (view.sizes[other] - 1) * view.strides[other];
  }
  return reach;
}

// By micro-batch, for a dimension that stays within one period. Empty if an index lies in two.
std::vector<int64_t> counts_along(const TensorType& view, int64_t dim, Split elements) {
  const int64_t first = view.offset % elements.period();
  const int64_t reach = reach_of(view, dim, elements.period());
  std::vector<int64_t> counts;
  int64_t counted = 0;
  for (size_t part = 0; part < elements.axis->parts(); ++part) {
    const int64_t end = elements.start(part + 1);
    const int64_t before = count_before(end - first, view.strides[dim], view.sizes[dim]);
    if (before > 0 && first + ((before - 1) * view.strides[dim]) + reach >= end) return {};
    counts.push_back(before - std::exchange(counted, before));
  }
  return counted == view.sizes[dim] ? counts : std::vector<int64_t>();
}

// The blocks of the dimension, and then one micro-batch's indices in each.
at::Tensor blocks_of(const at::Tensor& whole, const SplitDim& dim, size_t part) {
  const Split& split = dim.split;
  return whole.unflatten(dim.dim, {whole.size(dim.dim) / split.period(), split.period()})
      .narrow(dim.dim + 1, split.start(part), split.local(split.period(), part));
}

}  // namespace

Split Axes::of_counts(const std::vector<int64_t>& counts) {
  const int64_t unit =
      std::reduce(counts.begin(), counts.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  if (unit == 0) return {};
  return {.axis = &*axes_.insert({.starts = starts_of(counts, unit)}).first, .inner = unit};
}

Split Axes::even(int64_t size, size_t parts) {
  const auto count = static_cast<int64_t>(parts);
  std::vector<int64_t> counts(parts, size / count);
  std::fill_n(counts.begin(), size % count, (size / count) + 1);
  return of_counts(counts);
}

// Its unit is one element: which of them are neighbours depends on the micro-batch.
Split Axes::sorted(Split split, graph::NodeId node) {
  return {.axis = &*axes_.insert({.starts = starts_of(counts_of(split), 1), .order = node}).first};
}

Split Axes::unsorted(Split split) { return of_counts(counts_of(split)); }

SplitDim split_dim(const TensorType& view, Split buffer, Axes& axes) {
  if (buffer.inner % view.item_bytes() != 0 || view.numel() == 0) return {};
  const int64_t inner = buffer.inner / view.item_bytes();
  const int64_t period = buffer.axis->total() * inner;
  for (int64_t dim = 0; dim < view.dim(); ++dim) {
    const int64_t size = view.sizes[dim];
    const int64_t stride = view.strides[dim];
    if (size == 1 || stride <= 0 || stride >= period) continue;
    const int64_t reach = reach_of(view, dim, period);
    if (reach >= stride) continue;
    const Split all{.axis = buffer.axis, .inner = inner / stride};
    if (inner % stride == 0 && (view.offset % period) + reach < stride && size % all.period() == 0)
      return {.dim = dim, .split = all};
    if (all.is_sorted()) return {};
    const std::vector<int64_t> counts = counts_along(view, dim, {buffer.axis, inner});
    if (counts.empty()) return {};
    return {.dim = dim, .split = axes.of_counts(counts), .is_range = true};
  }
  return {};
}

std::optional<size_t> part_holding(const TensorType& view, Split buffer) {
  if (buffer.inner % view.item_bytes() != 0 || view.numel() == 0) return std::nullopt;
  const Split elements{.axis = buffer.axis, .inner = buffer.inner / view.item_bytes()};
  const int64_t first = view.offset % elements.period();
  const int64_t last = first + reach_of(view, -1, elements.period());
  for (size_t part = 0; part < buffer.axis->parts(); ++part) {
    if (elements.start(part) <= first && last < elements.start(part + 1)) return part;
  }
  return std::nullopt;
}

int64_t count_before(int64_t bound, int64_t step, int64_t count) {
  return bound <= 0 ? 0 : std::min((bound + step - 1) / step, count);
}

Split buffer_split(const TensorType& buffer, const TensorType& view, const SplitDim& wanted,
                   Axes& axes) {
  const Split split{.axis = wanted.split.axis,
                    .inner = wanted.split.inner * view.strides[wanted.dim] * view.item_bytes()};
  if (split.inner <= 0) return {};
  const SplitDim own = split_dim(buffer, split, axes);
  const SplitDim seen = split_dim(view, split, axes);
  const bool fits = own && !own.is_range && seen.dim == wanted.dim && seen.split == wanted.split;
  return fits ? split : Split();
}

TensorType local_type(const TensorType& view, Split buffer, const SplitDim& dim, size_t part) {
  const Split elements{.axis = buffer.axis, .inner = buffer.inner / view.item_bytes()};
  const int64_t period = elements.period();
  TensorType local = view;
  if (dim) local.sizes[dim.dim] = dim.split.local(view.sizes[dim.dim], part);
  for (int64_t& stride : local.strides) {
    if (stride > 0 && stride % period == 0)
      stride = std::max<int64_t>(elements.local(stride, part), 1);
  }
  const int64_t within = view.offset % period;
  int64_t first = within - elements.start(part);
  if (const int64_t step = dim ? view.strides[dim.dim] : 1; first < 0)
    first = ((first % step) + step) % step;
  local.offset = elements.local(view.offset - within, part) + first;
  if (local.numel() == 0) local.offset = 0;
  return local;
}

at::Tensor part_of(const at::Tensor& whole, const SplitDim& dim, size_t part) {
  const Split& split = dim.split;
  if (whole.size(dim.dim) != split.period())
    return blocks_of(whole, dim, part).flatten(dim.dim, dim.dim + 1);
  return whole.narrow(dim.dim, split.start(part), split.local(split.period(), part));
}

void set_part(const at::Tensor& whole, const SplitDim& dim, size_t part,
              const at::Tensor& contents) {
  const at::Tensor blocks = blocks_of(whole, dim, part);
  blocks.copy_(contents.reshape(blocks.sizes()));
}

}  // namespace headrace::shard
