// The parts of the search: placements, the list scheduler, polishing and the bound.
#include "headrace/schedule/greedy.h"

#include <algorithm>

#include "headrace/schedule/generate.h"
#include "headrace/schedule/local_search.h"
#include "headrace/schedule/problem.h"
#include "headrace/schedule/simulate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

TEST(Placement, DealsStagesInFourWays) {
  EXPECT_EQ(zigzag_placement(3, 8), (StageRanks{0, 1, 2, 2, 1, 0, 0, 1}));
  EXPECT_EQ(looped_placement(3, 5), (StageRanks{0, 1, 2, 0, 1}));
  EXPECT_EQ(consecutive_placement(3, std::vector{3.0, 1.0, 1.0, 1.0, 3.0}),
            (StageRanks{0, 1, 1, 1, 2}));
  EXPECT_EQ(levelled_placement(2, std::vector{1.0, 4.0, 2.0, 1.0}), (StageRanks{0, 1, 0, 0}));
  EXPECT_EQ(levelled_placement(3, std::vector{0.0, 0.0, 0.0}), (StageRanks{0, 1, 2}));
}

/// Any placement, and from the least memory that works to plenty.
std::pair<Problem, StageRanks> draw_problem(std::mt19937& random) {
  const int ranks = draw_between(random, 1, 5);
  StageRanks placement = looped_placement(ranks, draw_between(random, ranks, 4 * ranks));
  std::ranges::shuffle(placement, random);
  Costs costs = draw_costs(random, static_cast<int>(placement.size()));
  const double memory = least_memory(placement, costs) * draw_between(random, 2, 7) / 2;
  const Objective objective = draw_between(random, 0, 1) == 0 ? Objective::step : Objective::span;
  return {{ranks, draw_between(random, 1, 12), std::move(costs), memory, objective}, placement};
}

Policy draw_policy(std::mt19937& random) {
  const auto knob = [&] { return draw_between(random, 0, 8) / 4.0; };
  return {knob(), knob(), knob(), knob(), knob(), knob(), knob(), knob(), knob(), knob()};
}

void expect_sound(const Problem& problem, const StageRanks& placement, const Draft& draft) {
  const Schedule schedule(draft.rows);
  const Timeline timeline = simulate(schedule, problem.costs);
  EXPECT_EQ(schedule.microbatches(), problem.microbatches);
  EXPECT_EQ(schedule.placement(), placement);
  EXPECT_TRUE(takes_microbatches_in_order(schedule));
  EXPECT_PRED2(within, timeline.peak_memory, problem.memory);
  EXPECT_EQ(timeline.length(problem.objective), draft.score.length);
  EXPECT_PRED2(within, least_length(problem, placement), draft.score.length);
}

TEST(Greedy, FinishesUnderAnyPolicyWithinAnyMemoryThatHoldsOneMicrobatch) {
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const auto [problem, placement] = draw_problem(random);
    expect_sound(problem, placement, greedy_draft(problem, placement, draw_policy(random)));
  }
}

TEST(Greedy, ANewEndingIsSoundOrEmpty) {
  int finished = 0;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const auto [problem, placement] = draw_problem(random);
    const Draft model = greedy_draft(problem, placement, draw_policy(random));
    if (const Draft draft = greedy_ending(problem, model, draw_policy(random));
        !draft.rows.empty()) {
      expect_sound(problem, placement, draft);
      ++finished;
    }
  }
  EXPECT_GT(finished, 150);
}

TEST(Polish, KeepsADraftSoundAndOftenShortensIt) {
  int shortened = 0;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    const auto [problem, placement] = draw_problem(random);
    const Draft rough = greedy_draft(problem, placement, draw_policy(random));
    const Draft polished = polish(problem, rough, 200);
    expect_sound(problem, placement, polished);
    EXPECT_LE(polished.score.length, rough.score.length);
    shortened += polished.score.beats(rough.score) ? 1 : 0;
  }
  EXPECT_GT(shortened, 50);
}

TEST(Bound, IsReachedByTheZeroBubbleFamilies) {
  for (const auto& [name, memory] : {std::pair{"zb-h1", 8}, {"zb-v", 8}, {"v-half", 5}}) {
    const Schedule schedule = make_schedule(name, 8, 24);
    const Problem problem{8, 24, even_costs(8, schedule.stages()), 1.0 * memory};
    EXPECT_EQ(least_length(problem, schedule.placement()), simulate(schedule, problem.costs).step)
        << name;
  }
}

}  // namespace
}  // namespace headrace::schedule
