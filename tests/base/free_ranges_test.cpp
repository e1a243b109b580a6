// Free ranges, against a flag for each address.
#include "headrace/base/free_ranges.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

namespace headrace {
namespace {

using Range = FreeRanges::Range;

std::vector<Range> runs_of(const std::vector<bool>& is_free, int64_t floor) {
  std::vector<Range> runs;
  for (int64_t i = floor; i < std::ssize(is_free); ++i) {
    if (!is_free[i]) continue;
    if (runs.empty() || runs.back().end != i) runs.push_back({.begin = i});
    runs.back().end = i + 1;
  }
  return runs;
}

TEST(FreeRanges, FindsTheShortestFitAndJoinsNeighbours) {
  constexpr int64_t kSize = 64;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): repeatable
  FreeRanges free(kSize);
  std::vector<bool> is_free(kSize, true);
  std::vector<Range> taken;
  for (int step = 0; step < 5000; ++step) {
    const auto begin = static_cast<int64_t>(random() % kSize);
    const Range range{.begin = begin, .end = std::min<int64_t>(kSize, begin + 1 + (random() % 6))};
    const int64_t bytes = range.end - begin;
    std::vector<Range> fits = runs_of(is_free, begin);
    std::erase_if(fits, [&](const Range& run) { return run.end - run.begin < bytes; });
    const auto best =
        std::ranges::min_element(fits, {}, [](Range run) { return run.end - run.begin; });
    ASSERT_EQ(free.best_fit(bytes, begin).value_or(Range{.begin = -1}).begin,
              fits.empty() ? -1 : best->begin);
    const bool has_room = !fits.empty() && fits[0].begin == begin;
    ASSERT_EQ(free.take(range), has_room);
    if (has_room) {
      std::fill_n(is_free.begin() + begin, bytes, false);
      taken.push_back(range);
    } else if (random() % 2 == 0 && !taken.empty()) {
      std::swap(taken[random() % taken.size()], taken.back());
      std::fill(is_free.begin() + taken.back().begin, is_free.begin() + taken.back().end, true);
      free.give_back(taken.back());
      taken.pop_back();
    }
    ASSERT_EQ(free.ranges().size(), runs_of(is_free, 0).size());
  }
}

TEST(FreeRanges, FitsBelowACeiling) {
  FreeRanges free(100);
  ASSERT_TRUE(free.take({.begin = 20, .end = 30}));
  EXPECT_EQ(free.best_fit(10, 0, 42).value_or(Range()).begin, 30);
  EXPECT_EQ(free.best_fit(15, 2, 42).value_or(Range()).begin, 2);
  EXPECT_FALSE(free.best_fit(19, 2, 42));
}

}  // namespace
}  // namespace headrace
