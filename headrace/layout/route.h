// Redistribution plans: the collectives that lead from one layout to another, and what each sends.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "headrace/layout/layout.h"

namespace headrace::layout {

enum class Collective : std::uint8_t { none, all_gather, all_to_all, reduce_scatter, all_reduce };

std::string_view name_of(Collective collective);

/// One collective, among the ranks that differ only along `axes`.
struct Hop {
  Collective collective = Collective::none;
  Layout from;
  Layout to;
  Axes axes = 0;

  /// The axes along which it reduces.
  [[nodiscard]] Axes reduced() const;
  /// The axes along which each rank keeps what only it has, and pads that with zeros or ones.
  [[nodiscard]] Axes padded() const;
};

/// Empty for equal layouts. Without a reduction it is one hop, in which a rank receives only the
/// elements that it lacks.
std::vector<Hop> route(const Layout& from, const Layout& to, const MeshShape& mesh);

/// About the number of elements that a rank receives on that route, and some for each collective.
double cost_of_route(const Layout& from, const Layout& to, const MeshShape& mesh);

/// Consecutive indices of one dimension, in the sender's shard and in the receiver's.
struct Run {
  int64_t source = 0;
  int64_t target = 0;
  int64_t length = 0;
};

/// Runs for each dimension. It holds every combination of them.
using Block = std::vector<std::vector<Run>>;

/// What one rank of a hop's group gives another, or itself. Nothing if that is no element.
std::optional<Block> block_between(const Hop& hop, const Coordinate& sender,
                                   const Coordinate& receiver);

}  // namespace headrace::layout
