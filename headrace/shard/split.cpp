#include "headrace/shard/split.h"

#include <algorithm>
#include <numeric>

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

// Each other dimension steps by whole periods, or stays within one step of this one.
bool holds_axis(const TensorType& view, int64_t dim, int64_t period) {
  int64_t reach = view.offset % period % view.strides[dim];
  for (int64_t other = 0; other < view.dim(); ++other) {
    if (other != dim && view.strides[other] % period != 0)
      reach += (view.sizes[other] - 1) * view.strides[other];
  }
  return reach < view.strides[dim];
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
    if (size == 1 || stride <= 0 || stride >= period || inner % stride != 0 ||
        !holds_axis(view, dim, period)) {
      continue;
    }
    const Split all{.axis = buffer.axis, .inner = inner / stride};
    const int64_t first = view.offset % period / stride;
    if (first == 0 && size % all.period() == 0) return {.dim = dim, .split = all};
    if (first + size > all.period() || all.is_sorted()) return {};
    std::vector<int64_t> counts(all.axis->parts());
    for (size_t part = 0; part < counts.size(); ++part) {
      counts[part] = std::clamp(all.start(part + 1), first, first + size) -
                     std::clamp(all.start(part), first, first + size);
    }
    return {.dim = dim, .split = axes.of_counts(counts), .is_range = true};
  }
  return {};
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
  const int64_t step = view.strides[dim.dim];
  TensorType local = view;
  local.sizes[dim.dim] = dim.split.local(view.sizes[dim.dim], part);
  for (int64_t& stride : local.strides) {
    if (stride > 0 && stride % period == 0)
      stride = std::max<int64_t>(elements.local(stride, part), 1);
  }
  const int64_t within = view.offset % period;
  local.offset = elements.local(view.offset - within, part) +
                 std::max(within - elements.start(part), within % step);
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
