#include "headrace/layout/route.h"

#include <algorithm>
#include <array>
#include <iterator>

namespace headrace::layout {
namespace {

// What a collective costs before it has moved anything, in elements.
constexpr double kLatency = 1024;

std::vector<Run> common_runs(const std::vector<Range>& held, const std::vector<Range>& wanted) {
  std::vector<Run> runs;
  int64_t source = 0;  // where the current range of each begins in its shard
  int64_t target = 0;
  for (auto have = held.begin(), want = wanted.begin();
       have != held.end() && want != wanted.end();) {
    const int64_t start = std::max(have->start, want->start);
    const Run run{source + start - have->start, target + start - want->start,
                  std::min(have->end(), want->end()) - start};
    if (run.length > 0) {
      const bool continues = !runs.empty() &&
                             runs.back().source + runs.back().length == run.source &&
                             runs.back().target + runs.back().length == run.target;
      (continues ? runs.back() : runs.emplace_back(run.source, run.target)).length += run.length;
    }
    have->end() < want->end() ? source += have++->length : target += want++->length;
  }
  return runs;
}

// Whether every rank holds, under `coarse`, all that it holds under `fine`.
bool contains(const Division& coarse, const Division& fine, const MeshShape& mesh) {
  return std::ranges::all_of(coordinates_of(mesh), [&](const Coordinate& coordinate) {
    int64_t common = 0;
    for (const Run& run : common_runs(ranges_of(coarse, coordinate), ranges_of(fine, coordinate))) {
      common += run.length;
    }
    return common == local_size(fine, coordinate);
  });
}

// The axes of the cuts that some rank must cross for its new indices.
Axes crossed_axes(const Division& from, const Division& to, const MeshShape& mesh) {
  if (from == to) return 0;
  Axes axes = 0;
  for (size_t index = 0; index < from.size(); ++index) {
    Division leading = from;  // with only this factor's parts so far
    for (Factor& factor : leading) factor.parts.clear();
    for (const Part& part : from[index].parts) {
      leading[index].parts.push_back(part);
      if (!contains(leading, to, mesh)) axes |= axis_bit(part.axis);
    }
  }
  return axes;
}

int64_t ranks_along(Axes axes, const MeshShape& mesh) {
  int64_t ranks = 1;
  for (int axis = 0; axis < std::ssize(mesh); ++axis)
    ranks *= has_axis(axes, axis) ? mesh[axis] : 1;
  return ranks;
}

Hop make_hop(const Layout& from, const Layout& to, const MeshShape& mesh) {
  Hop hop{.from = from, .to = to};
  if (product_of(from.sizes()) == 0) return hop;
  Axes crossed = 0;
  for (size_t dim = 0; dim < from.dims.size(); ++dim) {
    crossed |= crossed_axes(from.dims[dim], to.dims[dim], mesh);
  }
  hop.axes = (crossed & ~hop.padded()) | hop.reduced();
  if (ranks_along(hop.axes, mesh) == 1) return hop;
  if (ranks_along(hop.reduced(), mesh) > 1) {
    hop.collective = from.dims == to.dims ? Collective::all_reduce : Collective::reduce_scatter;
  } else {
    const bool scatters = (hop.axes & to.dividing_axes()) != 0;
    hop.collective = scatters ? Collective::all_to_all : Collective::all_gather;
  }
  return hop;
}

double shard_size(const Layout& layout) {
  auto size = static_cast<double>(product_of(layout.sizes()));
  for (const Part& part : layout.parts()) size /= part.size;
  return size;
}

double cost_of_hops(const std::vector<Hop>& hops, const MeshShape& mesh) {
  double cost = 0;
  for (const Hop& hop : hops) {
    if (hop.collective == Collective::none) continue;
    const auto terms = static_cast<double>(ranks_along(hop.reduced(), mesh));
    const auto ranks = static_cast<double>(ranks_along(hop.axes, mesh));
    const double received = hop.collective == Collective::all_reduce ? 2 : terms;
    cost += kLatency + (shard_size(hop.to) * received * (ranks - 1) / ranks);
  }
  return cost;
}

std::vector<Hop> hops_through(const std::vector<Layout>& stops, const MeshShape& mesh) {
  std::vector<Hop> hops;
  for (size_t i = 1; i < stops.size(); ++i) {
    if (stops[i - 1] != stops[i]) hops.push_back(make_hop(stops[i - 1], stops[i], mesh));
  }
  return hops;
}

// `layout`, and inside its cuts those of `other` along `axes`.
Layout cut_further(Layout layout, const Layout& other, Axes axes) {
  for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
    for (const Part& part : parts_of(other.dims[dim])) {
      if (has_axis(axes, part.axis)) layout.dims[dim].back().parts.push_back(part);
    }
    layout.dims[dim] = simplified(layout.dims[dim]);
  }
  return layout;
}

// Which replica of its shard a rank is along an axis.
int replica_of(const std::vector<Part>& parts, const Coordinate& coordinate, int axis) {
  int replica = coordinate[axis];
  for (const Part& part : parts) {
    if (part.axis == axis) replica -= part.digit(coordinate) * part.stride;
  }
  return replica;
}

bool is_source(const Hop& hop, const Coordinate& sender, const Coordinate& receiver) {
  const std::vector<Part> parts = hop.from.parts();
  for (int axis = 0; axis < std::ssize(sender); ++axis) {
    if (has_axis(hop.reduced(), axis)) continue;
    const int replica = replica_of(parts, sender, axis);
    const bool fits = has_axis(hop.padded(), axis) ? replica == 0 && sender[axis] == receiver[axis]
                                                   : replica == replica_of(parts, receiver, axis);
    if (!fits) return false;
  }
  return true;
}

}  // namespace

std::string_view name_of(Collective collective) {
  constexpr std::array kNames{"take", "all_gather", "all_to_all", "reduce_scatter", "all_reduce"};
  return kNames[static_cast<size_t>(collective)];
}

Axes Hop::reduced() const { return from.pending & ~to.pending; }

Axes Hop::padded() const {
  const bool has_unit = to.reduction == Reduction::sum || to.reduction == Reduction::product;
  return has_unit ? to.pending & ~from.pending : 0;
}

std::vector<Hop> route(const Layout& from, const Layout& to, const MeshShape& mesh) {
  const Axes kept = from.reduction == to.reduction ? from.pending & to.pending : 0;
  const Axes reduced = from.pending & ~kept;
  if (reduced == 0) return hops_through({from, to}, mesh);
  const Layout done = to.with_pending(kept, from.reduction);
  const Axes scattered = reduced & to.dividing_axes();
  const Layout moved = to.with_pending(from.pending & ~scattered, from.reduction);
  // The cuts that `to` drops stay until the reduction is over.
  const Layout small =
      cut_further(moved, from, from.dividing_axes() & ~to.dividing_axes() & ~reduced);
  const std::array candidates{
      hops_through({from, moved, done, to}, mesh),
      hops_through({from, small, small.with_pending(kept, from.reduction), to}, mesh),
      hops_through({from, from.with_pending(kept, from.reduction), to}, mesh)};
  return *std::ranges::min_element(candidates, {},
                                   [&](const auto& hops) { return cost_of_hops(hops, mesh); });
}

double cost_of_route(const Layout& from, const Layout& to, const MeshShape& mesh) {
  return cost_of_hops(route(from, to, mesh), mesh);
}

std::optional<Block> block_between(const Hop& hop, const Coordinate& sender,
                                   const Coordinate& receiver) {
  if (!is_source(hop, sender, receiver)) return std::nullopt;
  Block block;
  for (size_t dim = 0; dim < hop.from.dims.size(); ++dim) {
    block.push_back(
        common_runs(ranges_of(hop.from.dims[dim], sender), ranges_of(hop.to.dims[dim], receiver)));
    if (block.back().empty()) return std::nullopt;
  }
  return block;
}

}  // namespace headrace::layout
