// The free parts of a range of addresses. A memory plan and the arena that follows it both use it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace headrace {

class FreeRanges {
 public:
  struct Range {
    int64_t begin = 0;
    int64_t end = 0;
  };

  explicit FreeRanges(int64_t size) : ranges_{{.begin = 0, .end = size}} {}

  /// The shortest that has room at `floor` or above, cut off there.
  [[nodiscard]] std::optional<Range> best_fit(int64_t bytes, int64_t floor = 0,
                                              int64_t ceiling = INT64_MAX) const;
  /// Does nothing and returns false unless all of it is free.
  bool take(Range range);
  void give_back(Range range);

  /// In order, and no two touch.
  [[nodiscard]] std::span<const Range> ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;
};

}  // namespace headrace
