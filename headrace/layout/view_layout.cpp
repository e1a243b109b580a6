#include "headrace/layout/view_layout.h"

#include <algorithm>
#include <iterator>

namespace headrace::layout {
namespace {

using views::Dim;

Sizes inputs_of(const std::vector<Dim>& dims) {
  Sizes inputs;
  for (const Dim& dim : dims) {
    if (dim.kind == Dim::Kind::input_dim) inputs.push_back(dim.number);
    std::ranges::copy(inputs_of(dim.inputs), std::back_inserter(inputs));
  }
  return inputs;
}

std::optional<Division> member_of(Division group, const Sizes& shape, int64_t id) {
  for (int64_t i = 0; i + 1 < std::ssize(shape); ++i) {
    auto halves = unflattened(group, shape[i]);
    if (!halves) return std::nullopt;
    if (i == id) return std::move(halves->first);
    group = std::move(halves->second);
  }
  return group;
}

// Nothing if data would have to move.
std::optional<Division> division_under(const Dim& dim, int64_t size, const Layout& input) {
  if (dim.kind == Dim::Kind::input_dim) return input.dims[dim.number];
  Division group;
  for (const int64_t member : inputs_of(dim.inputs)) group = joined(group, input.dims[member]);
  if (!is_divided(group)) return undivided(size);
  if (dim.kind == Dim::Kind::broadcast || dim.kind == Dim::Kind::repeat) return std::nullopt;
  // Every rank's shard of an empty group is empty, and so is the whole.
  if (size_of(group) == 0) return undivided(size);
  if (dim.kind == Dim::Kind::flatten) return group;
  return member_of(group, dim.group_shape, dim.number);
}

// Takes away the innermost cut of those dimensions.
void loosen(Layout& layout, Sizes dims) {
  std::erase_if(dims, [&](int64_t dim) { return !is_divided(layout.dims[dim]); });
  Division& division = layout.dims[dims.back()];
  const Part last = parts_of(division).back();
  division = keeping(division, [&](const Part& part) { return part != last; });
}

}  // namespace

ViewLayouts follow_view(const Layout& input, const views::DimMap& map, const Sizes& sizes) {
  ViewLayouts layouts{.input = input, .output = input};
  const Sizes used = inputs_of(map);
  for (int64_t dim = 0; dim < std::ssize(input.dims); ++dim) {
    if (std::ranges::count(used, dim) > 0) continue;
    layouts.input.dims[dim] = undivided(size_of(input.dims[dim]));
  }
  std::vector<Division>& output = layouts.output.dims;
  for (output.clear(); output.size() < map.size();) {
    const Dim& dim = map[output.size()];
    if (auto division = division_under(dim, sizes[output.size()], layouts.input)) {
      output.push_back(std::move(*division));
    } else {
      loosen(layouts.input, inputs_of({dim}));
      output.clear();
    }
  }
  return layouts;
}

ViewLayouts follow_slice(const Layout& input, size_t dim, int64_t start, int64_t length,
                         int64_t step) {
  ViewLayouts layouts{.input = input, .output = input};
  Division division = input.dims[dim];
  const int64_t size = size_of(division);
  if (length == size) return layouts;
  // Whole blocks of an outer factor that is not cut are on every rank.
  const int64_t block = size / division[0].size;
  if (division[0].parts.empty() && step == 1 && length > 0 && start % block == 0 &&
      length % block == 0) {
    division[0].size = length / block;
    layouts.output.dims[dim] = simplified(division);
  } else {
    layouts.input.dims[dim] = undivided(size);
    layouts.output.dims[dim] = undivided(length);
  }
  return layouts;
}

}  // namespace headrace::layout
