// The named schedules: their order, bubble and memory.
#include "headrace/schedule/generate.h"

#include <algorithm>
#include <limits>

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

// Qi et al., "Zero Bubble Pipeline Parallelism", Table 5: 1.5B on 8 ranks and 14.6B on 16.
TEST(Generate, ReproducesPublishedBubbles) {
  const StageCost small{18.522, 18.086, 9.337};
  const StageCost large{11.325, 11.308, 8.109};
  EXPECT_NEAR(time_evenly("1f1b", 8, 24, small, 0.601).bubble(), 0.2431, 5e-5);
  EXPECT_NEAR(time_evenly("zb-h1", 8, 24, small, 0.601).bubble(), 0.1585, 5e-5);
  EXPECT_NEAR(time_evenly("1f1b", 16, 128, large, 0.378).bubble(), 0.1251, 5e-5);
  EXPECT_NEAR(time_evenly("zb-h1", 16, 128, large, 0.378).bubble(), 0.0576, 5e-5);
}

std::string refusal_to_make(std::string_view name, int ranks, int microbatches) {
  return refusal_of([&] { make_schedule(name, ranks, microbatches); });
}

TEST(Generate, ListsTheLegalNames) {
  EXPECT_EQ(
      refusal_to_make("zb", 2, 2),
      "make_schedule: unknown schedule \"zb\". Choose from gpipe, 1f1b, zb-h1, zb-v, or \"auto\".");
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
