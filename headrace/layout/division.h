// How one dimension is divided among ranks: as factors, each bound to parts of mesh axes.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace headrace::layout {

using Sizes = std::vector<int64_t>;
using MeshShape = std::vector<int>;
/// A rank's index along each axis.
using Coordinate = std::vector<int>;

/// One digit of a rank's index along an axis. A whole axis has a stride of 1 and its own size.
struct Part {
  int axis = 0;
  int size = 1;
  int stride = 1;

  [[nodiscard]] int digit(const Coordinate& coordinate) const {
    return coordinate[axis] / stride % size;
  }
  /// Whether the two can cut one tensor: they are different digits.
  [[nodiscard]] bool fits_with(const Part& other) const;

  auto operator<=>(const Part&) const = default;
};

/// Each part in turn cuts what the earlier ones left, as `Tensor::chunk` does. The last chunks may
/// be short or empty.
struct Factor {
  int64_t size = 1;
  std::vector<Part> parts;

  /// Into how many chunks.
  [[nodiscard]] int64_t ways() const;
  [[nodiscard]] bool is_even() const { return size % ways() == 0; }

  auto operator<=>(const Factor&) const = default;
};

/// The factors of a dimension, outermost first. A rank holds every combination of its chunks.
using Division = std::vector<Factor>;

struct Range {
  int64_t start = 0;
  int64_t length = 0;

  [[nodiscard]] int64_t end() const { return start + length; }
  bool operator==(const Range&) const = default;
};

Division undivided(int64_t size);

int64_t size_of(const Division& division);
std::vector<Part> parts_of(const Division& division);
bool is_divided(const Division& division);

/// In as few factors as describe it, and at least one.
Division simplified(const Division& division);

/// The dimension that flattens these two.
Division joined(Division outer, const Division& inner);

/// The two dimensions that it unflattens to, the first of `outer` elements. Nothing if some rank's
/// elements would not fill a rectangle.
std::optional<std::pair<Division, Division>> unflattened(const Division& division, int64_t outer);

Division keeping(Division division, const std::function<bool(const Part&)>& is_kept);

int64_t local_size(const Division& division, const Coordinate& coordinate);

/// The indices that a rank holds, in order.
std::vector<Range> ranges_of(const Division& division, const Coordinate& coordinate);

}  // namespace headrace::layout
