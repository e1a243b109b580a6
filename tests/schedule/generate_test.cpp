// The named schedules: their order, bubble and memory.
#include "headrace/schedule/generate.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "headrace/schedule/clock.h"
#include "headrace/schedule/simulate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

Timeline time_evenly(std::string_view name, int ranks, int microbatches,
                     const StageCost& share = {}, double latency = 0) {
  const Schedule schedule = make_schedule(name, ranks, microbatches);
  return simulate(schedule, even_costs(ranks, schedule.stages(), share, latency));
}

template <class Check>
void for_small_sizes(Check check) {
  for (int ranks = 1; ranks <= 7; ++ranks) {
    for (int microbatches = 1; microbatches <= (2 * ranks) + 3; ++microbatches) {
      SCOPED_TRACE(concat(ranks, " ranks, ", microbatches, " micro-batches"));
      check(ranks, microbatches);
    }
  }
}

TEST(Generate, WritesTheKnownOrders) {
  EXPECT_EQ(make_schedule("gpipe", 2, 3).rows(),
            rows_from({"0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1F1 1F2 1B0 1B1 1B2"}));
  EXPECT_EQ(make_schedule("1f1b", 2, 3).rows(),
            rows_from({"0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"}));
  EXPECT_EQ(
      make_schedule("zb-h1", 2, 3).rows(),
      rows_from({"0F0 0F1 0I0 0W0 0F2 0I1 0W1 0I2 0W2", "1F0 1I0 1F1 1I1 1W0 1F2 1I2 1W1 1W2"}));
  EXPECT_THAT(make_schedule("zb-v", 3, 1).placement(), testing::ElementsAre(0, 1, 2, 2, 1, 0));
}

TEST(Generate, EveryFamilyHasTheAskedShapeAndKeepsMicrobatchesInOrder) {
  for (const std::string_view name : names()) {
    for_small_sizes([&](int ranks, int microbatches) {
      const Schedule schedule = make_schedule(name, ranks, microbatches);
      EXPECT_THAT(
          std::tuple(schedule.name(), schedule.ranks(), schedule.stages(), schedule.microbatches()),
          testing::FieldsAre(name, ranks, ranks * stages_per_rank(name), microbatches));
      EXPECT_TRUE(takes_microbatches_in_order(schedule)) << name;
    });
  }
}

TEST(Generate, LoopsRunInRoundsOfAnySize) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const int ranks = draw_between(random, 1, 9);
    const int microbatches = draw_between(random, 1, 5 * ranks);
    const Schedule schedule = make_schedule(seed % 2 == 0 ? "interleaved" : "interleaved-zb", ranks,
                                            microbatches, draw_between(random, 1, 4));
    EXPECT_EQ(schedule.microbatches(), microbatches);
    EXPECT_TRUE(takes_microbatches_in_order(schedule));
  }
}

TEST(Generate, GpipeAnd1f1bDifferOnlyInMemory) {
  for_small_sizes([](int ranks, int microbatches) {
    const Timeline gpipe = time_evenly("gpipe", ranks, microbatches);
    const Timeline one_f_one_b = time_evenly("1f1b", ranks, microbatches);
    EXPECT_EQ(gpipe.step, 3 * (microbatches + ranks - 1));
    EXPECT_EQ(one_f_one_b.step, gpipe.step);
    EXPECT_EQ(gpipe.peak_memory, microbatches);
    EXPECT_EQ(one_f_one_b.peak_memory, std::min(ranks, microbatches));
  });
}

TEST(Generate, ZbH1IdlesAThirdAsLongAs1f1bInTheSameMemory) {
  for_small_sizes([](int ranks, int microbatches) {
    const Timeline timeline = time_evenly("zb-h1", ranks, microbatches, {.kept_for_w = 1});
    EXPECT_LE(timeline.peak_memory, ranks);
    if (microbatches >= ranks) {
      EXPECT_EQ(timeline.step, (3 * microbatches) + ranks - 1);
    }
  });
}

void expect_zb_v_promises(int ranks, int microbatches) {
  const Timeline timeline = time_evenly("zb-v", ranks, microbatches, {.kept_for_w = 1});
  EXPECT_LE(timeline.peak_memory, ranks);
  if (microbatches >= (2 * ranks) - 1) {
    EXPECT_EQ(timeline.span, 3 * microbatches);
    EXPECT_EQ(timeline.step, (3 * microbatches) + ((ranks - 1) / 2.0));
  }
}

TEST(Generate, ZbVHasNoBubbleBySpanWithin1f1bsMemory) {
  for_small_sizes(expect_zb_v_promises);
  for (const auto& [ranks, microbatches] : {std::pair{13, 25}, {16, 70}, {33, 66}}) {
    SCOPED_TRACE(concat(ranks, " ranks"));
    expect_zb_v_promises(ranks, microbatches);
  }
}

Timeline time_looped(std::string_view name, int ranks, int microbatches, int stages_per_rank) {
  const Schedule schedule = make_schedule(name, ranks, microbatches, stages_per_rank);
  // Scaled so that each stage costs 1.
  const double count = stages_per_rank;
  return simulate(schedule, even_costs(ranks, schedule.stages(), {count, count, count, count, 1}));
}

void expect_looped_promises(int ranks, int microbatches, int count) {
  SCOPED_TRACE(concat(count, " stages per rank"));
  const Timeline depth_first = time_looped("interleaved", ranks, microbatches, count);
  const Timeline breadth_first = time_looped("looped-bfs", ranks, microbatches, count);
  const Timeline split = time_looped("interleaved-zb", ranks, microbatches, count);
  const int all = count * microbatches;
  EXPECT_EQ(breadth_first.peak_memory, all);
  if (microbatches >= ranks) {
    EXPECT_EQ(depth_first.step, 3 * (all + ranks - 1));
    EXPECT_EQ(breadth_first.step, depth_first.step);
    EXPECT_EQ(split.step, 3 * all + ranks - 1);
  }
  if (microbatches % ranks == 0) {
    EXPECT_EQ(depth_first.peak_memory, std::min(all, count * ranks + ranks - 1));
    EXPECT_EQ(split.peak_memory, count * ranks);
  }
}

TEST(Generate, LoopingDividesTheBubbleByTheStagesPerRank) {
  for (const int count : {1, 2, 3, 5}) {
    for_small_sizes(
        [&](int ranks, int microbatches) { expect_looped_promises(ranks, microbatches, count); });
  }
}

TEST(Generate, ZbH2HasNoBubbleBySpanInTwiceTheMemory) {
  for_small_sizes([](int ranks, int microbatches) {
    const Timeline timeline = time_evenly("zb-h2", ranks, microbatches, {.kept_for_w = 1});
    EXPECT_EQ(timeline.peak_memory, std::min(microbatches, 2 * ranks - 1));
    if (microbatches >= 2 * ranks - 1) {
      EXPECT_EQ(timeline.span, 3 * microbatches);
    }
  });
}

TEST(Generate, VHalfAndVMinTradeMemoryForBubble) {
  for (int ranks = 3; ranks <= 20; ++ranks) {
    SCOPED_TRACE(concat(ranks, " ranks"));
    const int microbatches = 2 * ranks;
    const Timeline half = time_evenly("v-half", ranks, microbatches, {.kept_for_w = 1});
    const Timeline least = time_evenly("v-min", ranks, microbatches, {.kept_for_w = 1});
    EXPECT_EQ(half.peak_memory, std::ceil((ranks + 1) / 2.0));
    EXPECT_EQ(least.peak_memory, std::ceil((ranks + 2) / 3.0));
    EXPECT_EQ(half.step, 3 * (microbatches + ranks - half.peak_memory) - 0.5);
    EXPECT_EQ(least.step,
              3 * (microbatches + ranks - least.peak_memory) + (ranks % 3 == 2 ? 1 : -0.5));
  }
}

TEST(Generate, DualpipeVHoldsOneActivationMoreThanZbV) {
  for_small_sizes([](int ranks, int microbatches) {
    const Timeline timeline = time_evenly("dualpipe-v", ranks, microbatches, {.kept_for_w = 1});
    EXPECT_LE(timeline.peak_memory, ranks + 0.5);
    if (microbatches >= 2 * ranks) {
      EXPECT_EQ(timeline.step, 3 * microbatches + (ranks - 1) / 2.0);
    }
  });
}

TEST(Generate, DualpipeVPairsEachForwardWithABackwardOfTheOtherStage) {
  EXPECT_THAT(make_schedule("dualpipe-v", 4, 10).csv(),
              testing::HasSubstr("1F6,6B2,6F4,1B0,1F7,6B3,6F5,1B1,"));
}

TEST(Generate, GpipesForwardRunsInClockTicks) {
  EXPECT_EQ(clock_cycles(3, 2),
            (std::vector<Tick>{{{0, 0}}, {{1, 0}, {0, 1}}, {{2, 0}, {1, 1}}, {{2, 1}}}));
  for_small_sizes([](int ranks, int microbatches) {
    const Timeline timeline = time_evenly("gpipe", ranks, microbatches);
    std::vector<Tick> ticks(microbatches + ranks - 1);
    for (int stage = 0; stage < ranks; ++stage) {
      for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
        const double start = timeline.ranks[stage].intervals[microbatch].start;
        ticks.at(static_cast<size_t>(start)).emplace_back(microbatch, stage);
      }
    }
    EXPECT_EQ(clock_cycles(microbatches, ranks), ticks);
  });
  EXPECT_EQ(refusal_of([] { clock_cycles(2, 0); }),
            "clock_cycles: stages is 0 but must be at least 1.");
}

TEST(Generate, TakesStagesPerRankWhereTheFamilyAllows) {
  EXPECT_EQ(make_schedule("interleaved", 2, 3).placement(), (StageRanks{0, 1, 0, 1}));
  EXPECT_EQ(make_schedule("looped-bfs", 2, 3, 3).stages(), 6);
  EXPECT_EQ(make_schedule("zb-v", 2, 3, 2).stages(), 4);
  EXPECT_EQ(refusal_of([] { make_schedule("zb-v", 2, 3, 3); }),
            "make_schedule: zb-v has 2 stages per rank, not 3. Leave the number out, or choose "
            "from interleaved, looped-bfs, interleaved-zb.");
  EXPECT_EQ(refusal_of([] { make_schedule("interleaved", 2, 3, 0); }),
            "make_schedule: stages per rank is 0 but must be at least 1.");
  EXPECT_THAT(refusal_of([] { make_schedule("interleaved", 2, 3, 2'000'000'000); }),
              testing::HasSubstr("over the limit of 65536"));
}

std::string refusal_to_make(std::string_view name, int ranks, int microbatches) {
  return refusal_of([&] { make_schedule(name, ranks, microbatches); });
}

TEST(Generate, ListsTheLegalNames) {
  EXPECT_EQ(
      refusal_to_make("zb", 2, 2),
      "make_schedule: unknown schedule \"zb\". Choose from gpipe, 1f1b, interleaved, looped-bfs, "
      "zb-h1, zb-h2, interleaved-zb, zb-v, v-half, v-min, dualpipe-v, or \"auto\".");
  EXPECT_THAT(refusal_to_make("auto", 2, 2), testing::HasSubstr("schedule::choose"));
}

TEST(Generate, RefusesBadSizes) {
  EXPECT_EQ(refusal_to_make("1f1b", 0, 2), "make_schedule: ranks is 0 but must be at least 1.");
  EXPECT_EQ(refusal_to_make("1f1b", 2, -1),
            "make_schedule: microbatches is -1 but must be at least 1.");
  EXPECT_EQ(
      refusal_to_make("zb-v", std::numeric_limits<int>::max(), 1),
      "make_schedule: 4294967294 stages are over the limit of 65536. Use fewer ranks or stages.");
  EXPECT_EQ(refusal_to_make("gpipe", 1024, 5000),
            "make_schedule: 1024 stages times 5000 micro-batches is over the limit of 4194304. Use "
            "at most 4096 micro-batches.");
}

}  // namespace
}  // namespace headrace::schedule
