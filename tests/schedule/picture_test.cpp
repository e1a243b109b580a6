// The timeline in the terminal.
#include "headrace/schedule/picture.h"

#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

std::string picture_of(const Schedule& schedule, int width, const StageCost& share = {}) {
  const Costs costs = even_costs(schedule.ranks(), schedule.stages(), share);
  return draw_text(schedule, simulate(schedule, costs), width).lines;
}

TEST(Picture, NumbersActionsWhenThereIsRoom) {
  EXPECT_EQ(picture_of(make_schedule("1f1b", 2, 2), 80),
            "rank 0 F0-F1-......B0----...B1----\n"
            "rank 1 ...F0-B0----F1-B1----......\n");
}

TEST(Picture, ShowsOnlyLettersWhenNarrow) {
  EXPECT_EQ(picture_of(make_schedule("1f1b", 2, 2), 20), "rank 0 FF..BB.BB\nrank 1 .FBBFBB..\n");
}

TEST(Picture, PutsARanksSecondStageInLowerCase) {
  EXPECT_EQ(picture_of(make_schedule("zb-v", 1, 1), 80), "rank 0 F0-f0-i0-w0-I0-W0-\n");
}

TEST(Picture, NumbersTheStagesOfARankThatHasMoreThanTwo) {
  const Schedule schedule(rows_from({"0F0 1F0 2F0 2B0 1B0 0B0"}));
  EXPECT_EQ(picture_of(schedule, 80), "rank 0 0F0-1F0-2F0-2B0-----1B0-----0B0-----\n");
  EXPECT_EQ(picture_of(schedule, 30), "rank 0 F0f0F0B0--b0--B0--\n");
}

TEST(Picture, SumsUpActionsThatAreNarrowerThanAColumn) {
  EXPECT_EQ(picture_of(make_schedule("gpipe", 1, 100), 20), "rank 0 FFFF#BBBBBBBB\n");
  EXPECT_EQ(picture_of(make_schedule("1f1b", 1, 100), 20), "rank 0 #############\n");
}

TEST(Picture, SamplesManyRanks) {
  const Schedule schedule = make_schedule("gpipe", 100, 1);
  const auto [lines, key] = draw_text(schedule, simulate(schedule, even_costs(100, 100)), 20);
  EXPECT_EQ(std::ranges::count(lines, '\n'), 32);
  EXPECT_THAT(lines, testing::EndsWith("rank 99 ....:.......\n"));
  EXPECT_THAT(key, testing::HasSubstr("32 of the 100 ranks are shown."));
}

TEST(Picture, IsEmptyWhenNothingTakesTime) {
  EXPECT_EQ(picture_of(make_schedule("gpipe", 1, 2), 80, {0, 0, 0}), "rank 0 \n");
}

TEST(Picture, NeverExceedsTheWidth) {
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    const int width = draw_between(random, 20, 200);
    const Schedule schedule = make_schedule("zb-v", 1 + (seed % 12), draw_between(random, 1, 20));
    const Timeline timeline = simulate(schedule, draw_costs(random, schedule.stages()));
    std::istringstream lines(draw_text(schedule, timeline, width).lines);
    for (std::string line; std::getline(lines, line);) {
      EXPECT_LE(line.size(), width) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace headrace::schedule
