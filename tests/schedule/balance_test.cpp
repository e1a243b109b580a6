// Balancing, against an exhaustive search.
#include "headrace/schedule/balance.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using Amounts = std::vector<double>;
using Starts = std::vector<size_t>;
/// The largest run, then the sum of squares.
using Unevenness = std::pair<double, double>;

Unevenness unevenness(const Amounts& costs, const Amounts& cuts, const Starts& starts) {
  Amounts runs{0};
  for (size_t item = 0; item < costs.size(); ++item) {
    if (std::ranges::binary_search(starts, item)) {
      runs.back() += cuts[item];
      runs.push_back(cuts[item]);
    }
    runs.back() += costs[item];
  }
  return {std::ranges::max(runs), std::inner_product(runs.begin(), runs.end(), runs.begin(), 0.0)};
}

Unevenness least_unevenness(const Amounts& costs, const Amounts& cuts, int parts) {
  Unevenness least{INFINITY, INFINITY};
  for (unsigned chosen = 0; chosen < 1U << costs.size(); chosen += 2) {
    if (std::popcount(chosen) != parts - 1) {
      continue;
    }
    Starts starts;
    for (unsigned rest = chosen; rest != 0; rest &= rest - 1) {
      starts.push_back(std::countr_zero(rest));
    }
    least = std::min(least, unevenness(costs, cuts, starts));
  }
  return least;
}

Amounts draw_amounts(std::mt19937& random, int count, int most) {
  Amounts amounts(count);
  std::ranges::generate(amounts, [&] { return draw_between(random, 0, most); });
  return amounts;
}

TEST(Balance, KeepsTheRestEvenBesideADominantItem) {
  EXPECT_EQ(balance(Amounts{100, 1, 1, 1, 1, 1, 1}, {}, 4), (Starts{1, 3, 5}));
}

TEST(Balance, AvoidsAnExpensiveCut) {
  const Amounts costs{2, 2, 2, 1, 3};
  EXPECT_EQ(balance(costs, Amounts{0, 0, 0, 9, 0}, 2), Starts{2});
  EXPECT_EQ(balance(costs, Amounts{0, 0, 9, 9, 0}, 2), Starts{4});
}

TEST(Balance, MatchesAnExhaustiveSearch) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const int items = draw_between(random, 1, 11);
    const int parts = draw_between(random, 1, items);
    const Amounts costs = draw_amounts(random, items, draw_between(random, 0, 20));
    const Amounts cuts = draw_amounts(random, items, draw_between(random, 0, 20));

    const Starts starts = balance(costs, cuts, parts);
    ASSERT_EQ(starts.size() + 1, parts);
    ASSERT_EQ(std::ranges::adjacent_find(starts, std::greater_equal()), starts.end());
    ASSERT_THAT(starts, testing::Each(testing::AllOf(testing::Gt(0), testing::Lt(items))));
    ASSERT_EQ(unevenness(costs, cuts, starts), least_unevenness(costs, cuts, parts));
  }
}

TEST(Balance, SplitsManyRoundedCostsEqually) {
  const Starts starts = balance(Amounts(10'240, 0.1), {}, 512);
  ASSERT_EQ(starts.size(), 511);
  for (size_t part = 0; part < starts.size(); ++part) {
    ASSERT_EQ(starts[part], 20 * (part + 1));
  }
}

TEST(Balance, RefusesBadArguments) {
  const Amounts two{1, 2};
  EXPECT_EQ(refusal_of([&] { balance(two, {}, 3); }),
            "balance: 2 items cannot be split into 3 parts. Ask for at least 1 and at most one per "
            "item.");
  EXPECT_EQ(refusal_of([&] { balance(two, Amounts{1}, 2); }),
            "balance: 1 cut cost for 2 items. Pass one per item, or none.");
  EXPECT_EQ(refusal_of([&] { balance(two, Amounts{0, -1}, 2); }),
            "balance: cut_costs[1] is -1 but must be from 0 to 1e100.");
  EXPECT_THAT(refusal_of([] { balance(Amounts(20'000), {}, 20'000); }),
              testing::HasSubstr("over the limit of 268435456"));
}

}  // namespace
}  // namespace headrace::schedule
