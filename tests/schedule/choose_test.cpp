// What "auto" picks.
#include "headrace/schedule/choose.h"

#include <cstdlib>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/sizes.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

TEST(Choose, PrefersZeroBubbleEvenOnTies) {
  EXPECT_EQ(choose(4, 8, even_costs(4, 4)).name(), "zb-h1");
  EXPECT_EQ(choose(4, 8, even_costs(4, 8)).name(), "zb-v");
  EXPECT_EQ(choose(1, 8, even_costs(1, 1), 100).name(), "zb-h1");
  EXPECT_EQ(choose(3, 7, even_costs(3, 3, {0.1, 0.7, 0}), 100).name(), "zb-h1");
}

TEST(Choose, SpendsMemoryWhenMessagesAreSlow) {
  const Costs costs = even_costs(2, 2, {}, 50);
  const Timeline ample = simulate(choose(2, 8, costs, 8), costs);
  EXPECT_EQ(ample.peak_memory, 8);
  EXPECT_LT(ample.step, simulate(make_schedule("gpipe", 2, 8), costs).step);
  EXPECT_EQ(simulate(choose(2, 8, costs), costs).peak_memory, 2);
}

TEST(Choose, DefaultMemoryAdmits1f1bOnUnevenStages) {
  const Costs heavy_first{.stages = {{.memory = 1.5}, {.memory = 0.5}}};
  const Costs heavy_last{.stages = {{.memory = 0.5}, {.memory = 1.5, .kept_for_w = 1}}};
  EXPECT_EQ(choose(2, 8, heavy_first).name(), "zb-h1");
  EXPECT_EQ(simulate(choose(2, 8, heavy_last), heavy_last).peak_memory, 1.5);
}

TEST(Choose, BuildsAScheduleWhenNoNamedOneFits) {
  const Costs costs = even_costs(4, 4);
  const Schedule schedule = choose(4, 8, costs, 2);
  EXPECT_EQ(schedule.name(), "auto");
  EXPECT_EQ(simulate(schedule, costs).peak_memory, 2);
}

TEST(Choose, GivesAHeavyStageARankOfItsOwn) {
  const Costs costs{.stages = {{}, {3, 3, 3}, {}, {}}};
  EXPECT_EQ(choose(2, 8, costs, 12).placement(), (StageRanks{0, 1, 0, 0}));
}

TEST(Choose, TakesStagesThatCostNothing) {
  const Costs costs = even_costs(3, 7, {0, 0, 0, 0}, 1);
  EXPECT_EQ(choose(3, 5, costs).stages(), 7);
  EXPECT_EQ(search(3, 5, {.share = {0, 0, 0}}).stages(), 3);
}

TEST(Choose, GivesTheSameScheduleEveryTime) {
  const Costs costs{.stages = {{1, 2, 1}, {2, 1, 1}, {1, 1, 3}, {}, {}}, .latency = 0.3};
  EXPECT_EQ(choose(3, 9, costs).rows(), choose(3, 9, costs).rows());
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

void expect_no_named_one_is_faster(const Schedule& chosen, const Costs& costs, double memory,
                                   Objective objective, const Costs& named_costs) {
  const Timeline ours = simulate(chosen, costs);
  EXPECT_PRED2(within, ours.peak_memory, memory);
  EXPECT_TRUE(takes_microbatches_in_order(chosen));
  const auto [count, rest] = std::div(static_cast<int>(named_costs.stages.size()), chosen.ranks());
  for (const std::string_view name : names()) {
    if (rest == 0 && allows_stages_per_rank(name, count)) {
      const Timeline named =
          simulate(make_schedule(name, chosen.ranks(), chosen.microbatches(), count), named_costs);
      EXPECT_TRUE(named.peak_memory > memory ||
                  within(ours.length(objective), named.length(objective)))
          << name;
    }
  }
}

TEST(Choose, FitsTheLimitAndIsNoSlowerThanANamedScheduleThatDoes) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const int ranks = draw_between(random, 1, 4);
    const int stages = draw_between(random, ranks, 3 * ranks);
    const int microbatches = draw_between(random, 1, 10);
    const Costs costs = draw_costs(random, stages);
    const double memory = draw_between(random, 6, 12);
    const Objective objective = seed % 2 == 0 ? Objective::step : Objective::span;
    expect_no_named_one_is_faster(choose(ranks, microbatches, costs, memory, objective), costs,
                                  memory, objective, costs);
    EXPECT_EQ(choose(ranks, microbatches, costs).stages(), stages);
  }
}

TEST(Search, FitsTheLimitAndIsNoSlowerThanANamedScheduleThatDoes) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const int ranks = draw_between(random, 1, 4);
    const Costs drawn = draw_costs(random, 1);
    SearchOptions options{.share = drawn.stages[0],
                          .latency = drawn.latency,
                          .memory = draw_between(random, 2, 4 * ranks) / 2.0,
                          .objective = seed % 2 == 0 ? Objective::step : Objective::span};
    options.share.memory = 1;
    const auto costs = [&](int stages) {
      return even_costs(ranks, stages, options.share, options.latency);
    };
    const Schedule found = search(ranks, draw_between(random, 1, 8), options);
    for (int count = 1; count <= kMostSearchedStagesPerRank; ++count) {
      expect_no_named_one_is_faster(found, costs(found.stages()), *options.memory,
                                    options.objective, costs(ranks * count));
    }
  }
}

TEST(Search, PicksTheStagesPerRankUnlessTheyAreGiven) {
  EXPECT_EQ(search(4, 8).stages(), 4 * kMostSearchedStagesPerRank);
  EXPECT_EQ(search(4, 8, {.objective = Objective::span}).name(), "zb-v");
  EXPECT_EQ(search(4, 8, {.memory = 7, .objective = Objective::span}).name(), "zb-h2");
  EXPECT_EQ(search(4, 8, {.stages_per_rank = 1}).name(), "zb-h1");
  EXPECT_EQ(search(4, 8, {.stages_per_rank = 6}).stages(), 24);
}

TEST(Search, RefusesWhatCannotWork) {
  EXPECT_EQ(refusal_of([] { search(2, 4, {.memory = 0.5}); }),
            "search: no schedule of 2 stages on 2 ranks fits in memory 0.5. The least that works "
            "is 1.");
  EXPECT_EQ(refusal_of([] { search(2, 4, {.stages_per_rank = -1}); }),
            "search: stages per rank is -1 but must be at least 1.");
  EXPECT_THAT(refusal_of([] { search(50'000, 50'000); }), testing::HasSubstr("limit of 4194304"));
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
