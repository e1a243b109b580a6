// Cuts that are chosen with the simulator.
#include "headrace/schedule/refine.h"

#include <gmock/gmock.h>

#include <limits>

#include "headrace/schedule/generate.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {
namespace {

using ::testing::ElementsAre;

constexpr double kAnyMemory = std::numeric_limits<double>::infinity();

TEST(Layers, StagesSumTheirLayersAndPayForTheirCuts) {
  const Layers layers{
      .costs = {.stages = {{1, 2, 3, 100, 1}, {1, 2, 3, 200, 0.25}, {4, 4, 4, 100, 0}}},
      .cut_costs = {0, 7, 0.5}};
  EXPECT_THAT(layers.balanced_cuts(2), ElementsAre(2));
  const Costs costs = layers.cut_at({2}, 2);
  EXPECT_THAT(costs.stages, ElementsAre(::testing::FieldsAre(2, 4.5, 6, 1.5, 0.5),
                                        ::testing::FieldsAre(4.5, 4, 4, 0.5, 0)));
}

TEST(RefineCuts, BalancesRanksWhereEqualStagesWouldNot) {
  // The first layer cannot be cut, so the other stage of its rank should be small.
  Layers layers{.costs = {.stages = std::vector<StageCost>(13)}};
  layers.costs.stages[0] = {6, 6, 6};
  const Schedule schedule = make_schedule("zb-v", 2, 16);
  const std::vector<size_t> balanced = layers.balanced_cuts(4);
  const std::vector<size_t> refined = refine_cuts(layers, balanced, schedule, kAnyMemory);
  EXPECT_THAT(balanced, ElementsAre(1, 5, 9));
  EXPECT_EQ(refined[2], 10);
  EXPECT_LT(simulate(schedule, layers.cut_at(refined, 2)).step,
            0.95 * simulate(schedule, layers.cut_at(balanced, 2)).step);
}

TEST(RefineCuts, GivesUpTimeToMeetAMemoryLimit) {
  const Layers layers{.costs = {.stages = std::vector<StageCost>(8)}};
  const Schedule schedule = make_schedule("1f1b", 2, 8);
  EXPECT_THAT(refine_cuts(layers, {4}, schedule, 2), ElementsAre(4));
  EXPECT_THAT(refine_cuts(layers, {4}, schedule, 1.5), ElementsAre(3));
}

}  // namespace
}  // namespace headrace::schedule
