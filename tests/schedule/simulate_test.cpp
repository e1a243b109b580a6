// Times and memory against cases small enough to work out on paper.
#include "headrace/schedule/simulate.h"

#include <cmath>

#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(Simulate, UsesEachStagesCostsAndDelaysMessages) {
  const Schedule schedule(rows_from({"0F0 0B0", "1F0 1I0 1W0"}));
  const Timeline timeline = simulate(schedule, {.stages = {{1, 2, 3}, {4, 5, 20}}, .latency = 0.5});
  EXPECT_THAT(timeline.ranks[0].intervals, ElementsAre(FieldsAre(0, 1), FieldsAre(11, 16)));
  EXPECT_THAT(timeline.ranks[1].intervals,
              ElementsAre(FieldsAre(1.5, 5.5), FieldsAre(5.5, 10.5), FieldsAre(10.5, 30.5)));
  EXPECT_EQ(timeline.step, 30.5);
  EXPECT_EQ(timeline.span, 29);
  EXPECT_DOUBLE_EQ(timeline.bubble(Objective::step), 1 - (17.5 / 30.5));
  EXPECT_DOUBLE_EQ(timeline.bubble(Objective::span), 1 - (17.5 / 29));
}

TEST(Simulate, StagesOnOneRankShareItsCostAndPayNoLatency) {
  const Timeline timeline = simulate(make_schedule("zb-v", 1, 4), even_costs(1, 2, {}, 100));
  EXPECT_EQ(timeline.step, 12);
  EXPECT_EQ(timeline.bubble(), 0);
}

TEST(Simulate, InputGradientFreesAllButWhatIsKeptForW) {
  const Schedule schedule(rows_from({"0F0 0I0 0F1 0I1 0F2 0W0 0W1 0B2"}));
  EXPECT_EQ(simulate(schedule, {.stages = {{.memory = 2, .kept_for_w = 0.25}}}).peak_memory, 3);
}

TEST(Simulate, ASlowSkipDelaysItsReceiverEachWay) {
  const auto step = [](const Schedule& schedule, const Skip& skip) {
    return simulate(schedule, {.stages = {{}, {}, {}}, .latency = 1, .skips = {skip}}).step;
  };
  const Schedule chain = make_schedule("1f1b", 3, 1);
  EXPECT_EQ(step(chain, {.from = 0, .to = 2}), 13);
  EXPECT_EQ(step(chain, {.from = 0, .to = 2, .latency = 10}), 26);
  const Schedule folded(rows_from({"0F0 2F0 2B0 0B0", "1F0 1B0"}));
  EXPECT_EQ(step(folded, {.from = 0, .to = 2, .latency = 10}), 13);
}

TEST(Simulate, ReportsMemoryWithoutRoundingNoise) {
  EXPECT_EQ(simulate(make_schedule("gpipe", 1, 3), {.stages = {{.memory = 0.1}}}).peak_memory, 0.3);
}

TEST(Simulate, FreeStagesHaveNoBubble) {
  EXPECT_EQ(simulate(make_schedule("1f1b", 2, 2), even_costs(2, 2, {0, 0, 0})).bubble(), 0);
}

TEST(Simulate, RefusesUnusableCosts) {
  const auto refusal = [](const Costs& costs) {
    return refusal_of([&] { simulate(make_schedule("1f1b", 2, 2), costs); });
  };
  EXPECT_EQ(refusal(even_costs(2, 4)),
            "simulate: schedule \"1f1b\" has 2 stages but there are costs for 4. Pass one cost per "
            "stage.");
  EXPECT_EQ(refusal({.stages = {{}, {.forward = -1}}}),
            "simulate: the forward cost of stage 1 is -1 but must be from 0 to 1e100.");
  EXPECT_EQ(refusal(even_costs(2, 2, {.kept_for_w = 2})),
            "simulate: kept_for_w of stage 0 is 2 but must be from 0 to 1.");
  EXPECT_EQ(refusal({.stages = {{}, {}}, .skips = {{0, 2}}}),
            "simulate: a skip leads from stage 0 to stage 2, but it must lead to a later stage, "
            "and the stages are 0 to 1.");
  EXPECT_EQ(refusal({.stages = {{}, {}}, .skips = {{0, 1, -1}}}),
            "simulate: the latency of the skip from stage 0 to stage 1 is -1 but must be from 0 to "
            "1e100.");
  EXPECT_EQ(refusal(even_costs(2, 2, {}, NAN)),
            "simulate: latency is nan but must be from 0 to 1e100.");
}

}  // namespace
}  // namespace headrace::schedule
