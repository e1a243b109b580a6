#include "headrace/layout/division.h"

#include <algorithm>

namespace headrace::layout {
namespace {

Range chunk_of(const Factor& factor, const Coordinate& coordinate) {
  Range range{.length = factor.size};
  for (const Part& part : factor.parts) {
    const int64_t chunk = (range.length + part.size - 1) / part.size;
    const int64_t skipped = std::min(range.length, chunk * part.digit(coordinate));
    range = {.start = range.start + skipped, .length = std::min(chunk, range.length - skipped)};
  }
  return range;
}

// Whether one factor with the parts of both would give each rank the same indices.
bool can_merge(const Factor& outer, const Factor& inner) {
  return outer.is_even() && (inner.ways() == 1 || (outer.size == outer.ways() && inner.is_even()));
}

// Neighbouring digits of one axis become one.
void merge_parts(Factor& factor) {
  if (!factor.is_even()) return;
  std::vector<Part> merged;
  for (const Part& part : factor.parts) {
    if (!merged.empty() && merged.back().axis == part.axis &&
        merged.back().stride == part.stride * part.size) {
      merged.back() = {part.axis, merged.back().size * part.size, part.stride};
    } else {
      merged.push_back(part);
    }
  }
  factor.parts = std::move(merged);
}

// The parts go to the outer factor until each rank has one index of it.
std::optional<std::pair<Factor, Factor>> halves_of(const Factor& factor, int64_t size) {
  if (factor.size % size != 0 || !factor.is_even()) return std::nullopt;
  Factor outer{.size = size};
  Factor inner{.size = factor.size / size};
  for (const Part& part : factor.parts) {
    const int64_t left = size / outer.ways();
    if (left % part.size == 0) {
      outer.parts.push_back(part);
    } else if (left == 1) {
      inner.parts.push_back(part);
    } else if (part.size % left == 0) {
      const auto minor = static_cast<int>(part.size / left);
      outer.parts.push_back({part.axis, static_cast<int>(left), part.stride * minor});
      inner.parts.push_back({part.axis, minor, part.stride});
    } else {
      return std::nullopt;
    }
  }
  return std::pair(std::move(outer), std::move(inner));
}

}  // namespace

bool Part::fits_with(const Part& other) const {
  if (axis != other.axis) return true;
  return *this != other &&
         (stride % (other.stride * other.size) == 0 || other.stride % (stride * size) == 0);
}

int64_t Factor::ways() const {
  int64_t ways = 1;
  for (const Part& part : parts) ways *= part.size;
  return ways;
}

Division undivided(int64_t size) { return {Factor{.size = size}}; }

int64_t size_of(const Division& division) {
  int64_t size = 1;
  for (const Factor& factor : division) size *= factor.size;
  return size;
}

std::vector<Part> parts_of(const Division& division) {
  std::vector<Part> parts;
  for (const Factor& factor : division) {
    parts.insert(parts.end(), factor.parts.begin(), factor.parts.end());
  }
  return parts;
}

bool is_divided(const Division& division) {
  return std::ranges::any_of(division, [](const Factor& factor) { return !factor.parts.empty(); });
}

Division simplified(const Division& division) {
  Division merged;
  for (const Factor& factor : division) {
    if (factor.size == 1 && factor.parts.empty()) continue;
    if (merged.empty() || !can_merge(merged.back(), factor)) {
      merged.push_back(factor);
      continue;
    }
    Factor& last = merged.back();
    last.size *= factor.size;
    last.parts.insert(last.parts.end(), factor.parts.begin(), factor.parts.end());
  }
  std::ranges::for_each(merged, merge_parts);
  return merged.empty() ? undivided(1) : merged;
}

Division joined(Division outer, const Division& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return simplified(outer);
}

std::optional<std::pair<Division, Division>> unflattened(const Division& division, int64_t outer) {
  if (outer == 0 || size_of(division) == 0) return std::nullopt;
  Division first;
  Division second;
  for (const Factor& factor : division) {
    const int64_t left = outer / size_of(first);
    if (left == 1) {
      second.push_back(factor);
    } else if (left % factor.size == 0) {
      first.push_back(factor);
    } else if (const auto halves = halves_of(factor, left)) {
      first.push_back(halves->first);
      second.push_back(halves->second);
    } else {
      return std::nullopt;
    }
  }
  return std::pair(simplified(first), simplified(second));
}

Division keeping(Division division, const std::function<bool(const Part&)>& is_kept) {
  for (Factor& factor : division) std::erase_if(factor.parts, std::not_fn(is_kept));
  return simplified(division);
}

int64_t local_size(const Division& division, const Coordinate& coordinate) {
  int64_t size = 1;
  for (const Factor& factor : division) size *= chunk_of(factor, coordinate).length;
  return size;
}

std::vector<Range> ranges_of(const Division& division, const Coordinate& coordinate) {
  if (local_size(division, coordinate) == 0) return {};
  std::vector<Range> ranges{{.length = 1}};
  for (const Factor& factor : division) {
    const Range chunk = chunk_of(factor, coordinate);
    std::vector<Range> finer;
    for (const Range& range : ranges) {
      if (chunk.length == factor.size) {
        finer.push_back({range.start * factor.size, range.length * factor.size});
        continue;
      }
      for (int64_t index = range.start; index < range.end(); ++index) {
        finer.push_back({(index * factor.size) + chunk.start, chunk.length});
      }
    }
    ranges = std::move(finer);
  }
  return ranges;
}

}  // namespace headrace::layout
