// The list scheduler and the placements that it is given.
#include "headrace/schedule/greedy.h"

#include <algorithm>

#include "headrace/schedule/simulate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

TEST(Placement, DealsStagesInThreeWays) {
  EXPECT_EQ(zigzag_placement(3, 8), (Placement{0, 1, 2, 2, 1, 0, 0, 1}));
  EXPECT_EQ(looped_placement(3, 5), (Placement{0, 1, 2, 0, 1}));
  EXPECT_EQ(consecutive_placement(3, std::vector{3.0, 1.0, 1.0, 1.0, 3.0}),
            (Placement{0, 1, 1, 1, 2}));
}

TEST(Greedy, FinishesWithinAnyMemoryThatHoldsOneMicrobatch) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const int ranks = draw_between(random, 1, 5);
    const int microbatches = draw_between(random, 1, 12);
    Placement placement = looped_placement(ranks, draw_between(random, ranks, 4 * ranks));
    std::ranges::shuffle(placement, random);
    const Costs costs = draw_costs(random, static_cast<int>(placement.size()));
    const double memory = least_memory(placement, costs) * draw_between(random, 2, 7) / 2;
    const Fallback fallback = seed % 2 == 0 ? Fallback::input_gradient : Fallback::weight_gradient;

    const Schedule schedule(greedy_rows(placement, microbatches, costs, memory, fallback));
    EXPECT_EQ(schedule.microbatches(), microbatches);
    EXPECT_EQ(schedule.placement(), placement);
    EXPECT_TRUE(takes_microbatches_in_order(schedule));
    EXPECT_PRED2(within, simulate(schedule, costs).peak_memory, memory);
  }
}

}  // namespace
}  // namespace headrace::schedule
