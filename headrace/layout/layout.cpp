#include "headrace/layout/layout.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <string_view>

#include "headrace/base/error.h"

namespace headrace::layout {
namespace {

// In the order of `Reduction`.
constexpr std::array<std::string_view, 5> kReductions{"sum", "avg", "product", "min", "max"};

struct AxisCut {
  FactorCut cut;
  Part part;
};

size_t checked_dim(int64_t dim, size_t dims, const Placement& placement) {
  const auto count = static_cast<int64_t>(dims);
  if (dim < -count || dim >= count) {
    fail<ArgumentError>(placement, " is out of range for a tensor of ", counted(dims, "dimension"),
                        ". Name one that it has, or use Replicate().");
  }
  return dim < 0 ? dim + count : dim;
}

void check_count(const Placements& placements, const MeshShape& mesh) {
  if (placements.size() == mesh.size()) return;
  fail<ArgumentError>(placements, " has ", counted(placements.size(), "placement"),
                      ", but the mesh has shape [", join(mesh), "]. Give one for each axis.");
}

void add_pending(Layout& layout, int axis, const Partial& partial) {
  const auto* const name = std::ranges::find(kReductions, partial.op);
  if (name == kReductions.end()) {
    fail<ArgumentError>("there is no Partial(", partial.op, "). Choose from ", join(kReductions),
                        '.');
  }
  const auto reduction = static_cast<Reduction>(name - kReductions.begin());
  if (layout.pending != 0 && layout.reduction != reduction) {
    fail<ArgumentError>("Partial(", kReductions[static_cast<size_t>(layout.reduction)],
                        ") and Partial(", partial.op, ") have no order. Use one kind of Partial.");
  }
  layout.pending |= axis_bit(axis);
  layout.reduction = reduction;
}

std::vector<AxisCut> cuts_of(const Placement& placement, int axis, const Sizes& sizes, int ranks) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    const size_t dim = checked_dim(shard->dim, sizes.size(), placement);
    return {{{.dim = static_cast<int64_t>(dim), .factors = {sizes[dim]}}, {axis, ranks}}};
  }
  const auto* shard = std::get_if<FactorShard>(&placement);
  if (shard == nullptr) return {};
  std::vector<AxisCut> cuts;
  for (FactorCut cut : shard->cuts) {
    cut.dim = static_cast<int64_t>(checked_dim(cut.dim, sizes.size(), placement));
    const Part part{axis, cut.ways != 0 ? cut.ways : ranks, cut.stride};
    const bool fits =
        cut.index >= 0 && cut.index < std::ssize(cut.factors) &&
        std::ranges::min(cut.factors) >= 0 && product_of(cut.factors) == sizes[cut.dim] &&
        part.size > 0 && part.stride > 0 && ranks % (int64_t{part.size} * part.stride) == 0 &&
        std::ranges::all_of(cuts, [&](const AxisCut& each) { return each.part.fits_with(part); });
    if (!fits) {
      fail<ArgumentError>(placement, " does not fit shape [", join(sizes), "] on an axis of ",
                          counted(ranks, "rank"), ". Its factors must multiply to that size.");
    }
    cuts.push_back({std::move(cut), part});
  }
  return cuts;
}

Division division_of(const std::vector<AxisCut>& cuts, int64_t dim, int64_t size) {
  Division division;
  Sizes factors;
  for (const auto& [cut, part] : cuts) {
    if (cut.dim != dim) continue;
    if (division.empty()) {
      factors = cut.factors;
      for (const int64_t each : factors) division.push_back({.size = each});
    } else if (cut.factors != factors) {
      fail<ArgumentError>("dimension ", dim, " is viewed both as [", join(factors), "] and as [",
                          join(cut.factors), "]. Give every axis that cuts it the same factors.");
    }
    division[cut.index].parts.push_back(part);
  }
  return division.empty() ? undivided(size) : simplified(division);
}

bool is_plain_shard(const Division& division, const MeshShape& mesh) {
  const std::vector<Part>& parts = division[0].parts;
  return division.size() == 1 && std::ranges::is_sorted(parts) &&
         std::ranges::all_of(parts, [&](const Part& part) { return part.size == mesh[part.axis]; });
}

void add_factor_cuts(Placements& placements, int64_t dim, const Division& division,
                     const MeshShape& mesh) {
  Sizes factors;
  for (const Factor& factor : division) factors.push_back(factor.size);
  for (int64_t index = 0; index < std::ssize(division); ++index) {
    const std::vector<Part>& parts = division[index].parts;
    for (int order = 0; order < std::ssize(parts); ++order) {
      const auto [axis, size, stride] = parts[order];
      Placement& placement = placements[axis];
      if (!std::holds_alternative<FactorShard>(placement)) placement = FactorShard();
      std::get<FactorShard>(placement).cuts.push_back(
          {dim, factors, index, size == mesh[axis] ? 0 : size, stride, order});
    }
  }
}

// Adds up each cut dimension over the ranks that are first along every other axis.
Sizes whole_sizes(const Placements& placements, const std::vector<Sizes>& local_shards,
                  const MeshShape& mesh) {
  const std::vector<Coordinate> coordinates = coordinates_of(mesh);
  Sizes sizes(local_shards[0].size());
  for (size_t rank = 0; rank < local_shards.size(); ++rank) {
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      bool counts = true;
      for (size_t axis = 0; axis < mesh.size(); ++axis) {
        const auto* shard = std::get_if<Shard>(&placements[axis]);
        counts &= (shard != nullptr && checked_dim(shard->dim, sizes.size(), *shard) == dim) ||
                  coordinates[rank][axis] == 0;
      }
      if (counts) sizes[dim] += local_shards[rank][dim];
    }
  }
  for (const Placement& placement : placements) {
    if (const auto* shard = std::get_if<FactorShard>(&placement)) {
      for (const FactorCut& cut : shard->cuts) {
        sizes[checked_dim(cut.dim, sizes.size(), placement)] = product_of(cut.factors);
      }
    }
  }
  return sizes;
}

}  // namespace

Layout Layout::replicated(const Sizes& sizes) {
  Layout layout;
  std::ranges::transform(sizes, std::back_inserter(layout.dims), undivided);
  return layout;
}

Sizes Layout::sizes() const {
  Sizes sizes;
  std::ranges::transform(dims, std::back_inserter(sizes), size_of);
  return sizes;
}

Sizes Layout::local_sizes(const Coordinate& coordinate) const {
  Sizes sizes;
  for (const Division& division : dims) sizes.push_back(local_size(division, coordinate));
  return sizes;
}

std::vector<Part> Layout::parts() const {
  std::vector<Part> parts;
  for (const Division& division : dims) {
    std::ranges::copy(parts_of(division), std::back_inserter(parts));
  }
  return parts;
}

Axes Layout::dividing_axes() const {
  Axes axes = 0;
  for (const Part& part : parts()) axes |= axis_bit(part.axis);
  return axes;
}

Layout Layout::with_pending(Axes axes, Reduction op) const {
  return {.dims = dims, .pending = axes, .reduction = axes != 0 ? op : Reduction::sum};
}

Layout layout_of(const Placements& placements, const Sizes& sizes, const MeshShape& mesh) {
  check_count(placements, mesh);
  Layout layout;
  std::vector<AxisCut> cuts;
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    const Placement& placement = placements[axis];
    if (const auto* partial = std::get_if<Partial>(&placement)) add_pending(layout, axis, *partial);
    std::ranges::move(cuts_of(placement, axis, sizes, mesh[axis]), std::back_inserter(cuts));
  }
  std::ranges::stable_sort(cuts, {}, [](const AxisCut& each) { return each.cut.order; });
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    layout.dims.push_back(division_of(cuts, dim, sizes[dim]));
  }
  return layout;
}

Placements placements_of(const Layout& layout, const MeshShape& mesh) {
  Placements placements(mesh.size());
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    if (!has_axis(layout.pending, axis)) continue;
    placements[axis] = Partial{std::string(kReductions[static_cast<size_t>(layout.reduction)])};
  }
  for (int64_t dim = 0; dim < std::ssize(layout.dims); ++dim) {
    const Division& division = layout.dims[dim];
    if (is_plain_shard(division, mesh)) {
      for (const Part& part : division[0].parts) placements[part.axis] = Shard{dim};
    } else {
      add_factor_cuts(placements, dim, division, mesh);
    }
  }
  return placements;
}

std::string describe(const Layout& layout, const MeshShape& mesh) {
  return concat('[', join(layout.sizes()), "] as ", placements_of(layout, mesh));
}

Layout layout_of_shards(const Placements& placements, const std::vector<Sizes>& local_shards,
                        const MeshShape& mesh) {
  check_count(placements, mesh);
  for (size_t rank = 0; rank < local_shards.size(); ++rank) {
    if (local_shards[rank].size() == local_shards[0].size()) continue;
    fail<ArgumentError>("the ranks disagree on the shape. Rank 0 has [", join(local_shards[0]),
                        "] and rank ", rank, " has [", join(local_shards[rank]),
                        "]. Give every shard the same number of dimensions.");
  }
  Layout layout = layout_of(placements, whole_sizes(placements, local_shards, mesh), mesh);
  const std::vector<Coordinate> coordinates = coordinates_of(mesh);
  for (size_t rank = 0; rank < local_shards.size(); ++rank) {
    const Sizes expected = layout.local_sizes(coordinates[rank]);
    if (local_shards[rank] == expected) continue;
    fail<ArgumentError>("the ranks disagree on the shape. Rank ", rank, " has [",
                        join(local_shards[rank]), "], but its shard of ", describe(layout, mesh),
                        " is [", join(expected), "]. Cut the tensor as Tensor.chunk does.");
  }
  return layout;
}

std::vector<Coordinate> coordinates_of(const MeshShape& mesh) {
  std::vector<Coordinate> coordinates(1);
  for (const int size : mesh) {
    std::vector<Coordinate> longer;
    for (const Coordinate& prefix : coordinates) {
      for (int index = 0; index < size; ++index) longer.emplace_back(prefix).push_back(index);
    }
    coordinates = std::move(longer);
  }
  return coordinates;
}

int64_t product_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

}  // namespace headrace::layout
