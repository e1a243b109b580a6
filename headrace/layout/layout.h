// Which elements of a tensor each rank of a mesh holds, and what is still to be done to them.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "headrace/layout/division.h"
#include "headrace/layout/placement.h"

namespace headrace::layout {

/// A set of mesh axes, as bits.
using Axes = uint64_t;

inline Axes axis_bit(int axis) { return Axes{1} << static_cast<unsigned>(axis); }
inline bool has_axis(Axes axes, int axis) { return (axes & axis_bit(axis)) != 0; }

enum class Reduction : std::uint8_t { sum, average, product, minimum, maximum };

/// Digits of the mesh that neither divide a dimension nor are pending hold replicas.
struct Layout {
  std::vector<Division> dims;
  /// Along these the ranks' values are yet to be reduced.
  Axes pending = 0;
  Reduction reduction = Reduction::sum;  // and that if none is pending

  static Layout replicated(const Sizes& sizes);

  [[nodiscard]] Sizes sizes() const;
  [[nodiscard]] Sizes local_sizes(const Coordinate& coordinate) const;
  [[nodiscard]] std::vector<Part> parts() const;
  [[nodiscard]] Axes dividing_axes() const;
  [[nodiscard]] bool is_replicated() const { return (pending | dividing_axes()) == 0; }
  /// The same division of the dimensions.
  [[nodiscard]] Layout with_pending(Axes axes, Reduction op = Reduction::sum) const;

  auto operator<=>(const Layout&) const = default;
};

/// Throws `ArgumentError`, with no caller's name, for placements that do not fit.
Layout layout_of(const Placements& placements, const Sizes& sizes, const MeshShape& mesh);

Placements placements_of(const Layout& layout, const MeshShape& mesh);

/// `[6, 8] as [Shard(0), Replicate()]`.
std::string describe(const Layout& layout, const MeshShape& mesh);

/// The layout under which the ranks, in order, hold shards of these shapes. Throws as `layout_of`
/// does, and if they are no chunks of one tensor.
Layout layout_of_shards(const Placements& placements, const std::vector<Sizes>& local_shards,
                        const MeshShape& mesh);

/// Of every rank, in order.
std::vector<Coordinate> coordinates_of(const MeshShape& mesh);

int64_t product_of(const Sizes& sizes);

}  // namespace headrace::layout
