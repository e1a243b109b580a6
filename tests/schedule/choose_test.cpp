// What "auto" picks.
#include "headrace/schedule/choose.h"

#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

TEST(Choose, PrefersZeroBubbleEvenOnTies) {
  EXPECT_EQ(choose(4, 8, even_costs(4, 4)).name(), "zb-h1");
  EXPECT_EQ(choose(4, 8, even_costs(4, 8)).name(), "zb-v");
  EXPECT_EQ(choose(1, 8, even_costs(1, 1), 100).name(), "zb-h1");
  EXPECT_EQ(choose(3, 7, even_costs(3, 3, {0.1, 0.7, 0}), 100).name(), "zb-h1");
}

TEST(Choose, SpendsMemoryOnGpipeWhenMessagesAreSlow) {
  const Costs costs = even_costs(2, 2, {}, 50);
  EXPECT_EQ(choose(2, 8, costs, 8).name(), "gpipe");
  EXPECT_EQ(choose(2, 8, costs).name(), "zb-h1");
}

TEST(Choose, DefaultMemoryAdmits1f1bOnUnevenStages) {
  const Costs heavy_first{.stages = {{.memory = 1.5}, {.memory = 0.5}}};
  const Costs heavy_last{.stages = {{.memory = 0.5}, {.memory = 1.5, .kept_for_w = 1}}};
  EXPECT_EQ(choose(2, 8, heavy_first).name(), "zb-h1");
  EXPECT_EQ(choose(2, 8, heavy_last).name(), "1f1b");
}

TEST(Choose, BuildsAScheduleWhenNoNamedOneFits) {
  const Costs costs = even_costs(4, 4);
  const Schedule schedule = choose(4, 8, costs, 2);
  EXPECT_EQ(schedule.name(), "greedy");
  EXPECT_EQ(simulate(schedule, costs).peak_memory, 2);
}

TEST(Choose, KeepsTheBusiestRankBusyForAnyStageCount) {
  for (const int ranks : {2, 3, 4}) {
    for (int stages = ranks; stages <= 4 * ranks; ++stages) {
      const Costs costs = even_costs(ranks, stages);
      const int most_stages = (stages + ranks - 1) / ranks;
      const double busiest = 32.0 * 3 * most_stages * ranks / stages;
      EXPECT_LT(simulate(choose(ranks, 32, costs), costs).step, 1.15 * busiest)
          << stages << " stages on " << ranks << " ranks";
    }
  }
}

TEST(Choose, FitsTheLimitAndIsNoSlowerThanANamedScheduleThatDoes) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const int ranks = draw_between(random, 1, 4);
    const int stages = draw_between(random, ranks, (2 * ranks) + 1);
    const int microbatches = draw_between(random, 1, 10);
    const Costs costs = draw_costs(random, stages);
    const double memory = draw_between(random, 6, 12);
    const Objective objective = seed % 2 == 0 ? Objective::step : Objective::span;

    const Timeline chosen = simulate(choose(ranks, microbatches, costs, memory, objective), costs);
    EXPECT_PRED2(within, chosen.peak_memory, memory);
    EXPECT_EQ(choose(ranks, microbatches, costs).stages(), stages);
    for (const std::string_view name : names()) {
      if (ranks * stages_per_rank(name) == stages) {
        const Timeline named = simulate(make_schedule(name, ranks, microbatches), costs);
        EXPECT_TRUE(named.peak_memory > memory ||
                    within(chosen.length(objective), named.length(objective)))
            << name;
      }
    }
  }
}

TEST(Choose, SaysTheLeastMemoryThatWorks) {
  const Costs costs = even_costs(2, 3);
  EXPECT_EQ(refusal_of([&] { choose(2, 4, costs, 1); }),
            "choose: no schedule of 3 stages on 2 ranks fits in memory 1. The least that works is "
            "1.33333333333.");
  EXPECT_EQ(choose(2, 4, costs, 1.33333333333).stages(), 3);
}

TEST(Choose, RefusesFewerStagesThanRanks) {
  EXPECT_EQ(refusal_of([] { choose(3, 4, even_costs(2, 2)); }),
            "choose: 2 stages cannot occupy 3 ranks. Use fewer ranks or more stages.");
}

}  // namespace
}  // namespace headrace::schedule
