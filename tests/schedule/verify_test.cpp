// What `Schedule` accepts, and the words in which it refuses the rest.
#include "headrace/schedule/verify.h"

#include <limits>

#include "headrace/schedule/generate.h"
#include "headrace/schedule/schedule.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using testing::StartsWith;

std::string fault_in(const Rows& rows) {
  return refusal_of([&] { return Schedule(rows); });
}

TEST(Verify, DerivesTheShapeAndAcceptsAnyOrderThatCanRun) {
  const Schedule schedule(rows_from({"1F1 1F0 1B0 1I1 1W1", "0F1 0F0 0I1 0B0 0W1"}));
  EXPECT_EQ(schedule.name(), "custom");
  EXPECT_EQ(schedule.ranks(), 2);
  EXPECT_EQ(schedule.microbatches(), 2);
  EXPECT_THAT(schedule.placement(), testing::ElementsAre(1, 0));
  EXPECT_EQ(schedule.csv(), "1F1,1F0,1B0,1I1,1W1\n0F1,0F0,0I1,0B0,0W1\n");
}

TEST(Verify, NamesTheMissingAction) {
  EXPECT_EQ(fault_in(rows_from({"0F0 0I0"})),
            "Schedule: 0W0 is missing. Each stage runs each micro-batch once: F, then either B, or "
            "I and W.");
  EXPECT_THAT(fault_in(rows_from({"0F0"})), StartsWith("Schedule: 0B0 is missing."));
  EXPECT_THAT(fault_in(rows_from({"0F0 0W0"})), StartsWith("Schedule: 0I0 is missing."));
  EXPECT_THAT(fault_in(rows_from({"0F0 0B0", "2F0 2B0"})), StartsWith("Schedule: 1F0 is missing."));
}

TEST(Verify, NamesTheRepeatedAction) {
  EXPECT_THAT(fault_in(rows_from({"0F0 0F0 0B0"})), StartsWith("Schedule: 0F0 is repeated."));
  EXPECT_THAT(fault_in(rows_from({"0F0 0B0 0W0"})),
              StartsWith("Schedule: 0W0 repeats work of 0B0."));
  EXPECT_THAT(fault_in(rows_from({"0F0 0I0 0B0"})),
              StartsWith("Schedule: 0B0 repeats work of 0I0."));
}

TEST(Verify, NamesAStageOnTwoRanks) {
  EXPECT_EQ(fault_in(rows_from({"0F0", "0B0"})),
            "Schedule: stage 0 is on both rank 0 and rank 1, which runs 0B0. Keep all of a stage's "
            "actions on one rank.");
}

TEST(Verify, NamesTheWrongOrder) {
  EXPECT_EQ(fault_in(rows_from({"0F0 0W0 0I0"})),
            "Schedule: rank 0 runs 0W0 before 0I0, which it needs. Move 0W0 later.");
  EXPECT_THAT(fault_in(rows_from({"0B0 0F0"})), StartsWith("Schedule: rank 0 runs 0B0 before 0F0"));
  EXPECT_THAT(fault_in(rows_from({"0F0 1F0 0B0 1B0"})),
              StartsWith("Schedule: rank 0 runs 0B0 before 1B0"));
}

TEST(Verify, NamesOnlyTheRanksInTheCycleOfADeadlock) {
  EXPECT_EQ(fault_in(rows_from({"0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1", "2F0 2F1 2B0 2B1"})),
            "Schedule: deadlock: rank 1 waits at 1B0 for 2B0 from rank 2; rank 2 waits at 2F1 for "
            "1F1 from rank 1. Move one of the awaited actions ahead of its rank's wait.");
}

TEST(Verify, NamesTheSkipThatAnOrderBreaks) {
  const auto fault = [](const char* row, const Skip& skip) {
    return refusal_of([&] { verify(rows_from({row, "1F0 1B0"}), std::vector{skip}); });
  };
  EXPECT_EQ(fault("0F0 2F0 2B0 0B0", {0, 2}), "nothing was thrown");
  EXPECT_EQ(fault("2F0 0F0 2B0 0B0", {0, 2}),
            "Schedule: rank 0 runs 2F0 before 0F0, which it needs for the skip from stage 0 to "
            "stage 2. Move 2F0 later.");
  EXPECT_THAT(fault("0F0 2F0 0B0 2B0", {0, 2}), StartsWith("Schedule: rank 0 runs 0B0 before 2B0"));
  EXPECT_THAT(fault("0F0 2F0 2B0 0B0", {2, 0}), StartsWith("Schedule: a skip leads from stage 2"));
}

TEST(Verify, RefusesEmptyRowsAndAbsurdNumbers) {
  constexpr int kHuge = std::numeric_limits<int>::max();
  EXPECT_THAT(fault_in({}), StartsWith("Schedule: there are no rows."));
  EXPECT_THAT(fault_in(rows_from({"0F0 0B0", ""})), StartsWith("Schedule: rank 1 has no actions."));
  EXPECT_EQ(fault_in(rows_from({"0F-1"})),
            "Schedule: rank 0 runs 0F-1, but stages and micro-batches count from 0.");
  EXPECT_THAT(fault_in({{Action{.stage = kHuge}}}), testing::HasSubstr("limit of 65536"));
  EXPECT_THAT(fault_in({{Action{.microbatch = kHuge}}}), testing::HasSubstr("limit of 4194304"));
}

/// The definition, with no regard for speed.
bool runs_to_the_end(Rows rows, int stages) {
  std::map<std::string, bool> done;
  const auto ready = [&](const Action& action) {
    const auto has = [&](int stage, Pass pass) {
      return stage < 0 || stage == stages || done[concat(Action{stage, pass, action.microbatch})];
    };
    const int stage = action.stage;
    if (action.pass == Pass::forward) {
      return has(stage - 1, Pass::forward);
    }
    if (action.pass == Pass::weight_gradient) {
      return has(stage, Pass::input_gradient);
    }
    return has(stage, Pass::forward) &&
           (has(stage + 1, Pass::input_gradient) || has(stage + 1, Pass::backward));
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto& row : rows) {
      for (; !row.empty() && ready(row.front()); row.erase(row.begin())) {
        done[concat(row.front())] = moved = true;
      }
    }
  }
  return rows == Rows(rows.size());
}

TEST(Verify, AgreesWithTheDefinitionOnShuffledSchedules) {
  int accepted = 0;
  for (int seed = 0; seed < 400; ++seed) {
    std::mt19937 random(seed);
    const int ranks = draw_between(random, 1, 4);
    const Schedule valid = make_schedule(names()[seed % names().size()], ranks, 3);
    Rows rows = valid.rows();
    for (auto& row : rows) {
      const int index = draw_between(random, 1, static_cast<int>(row.size()) - 1);
      std::swap(row[index - 1], row[index]);
    }
    const bool runs = runs_to_the_end(rows, valid.stages());
    ASSERT_EQ(fault_in(rows) == "nothing was thrown", runs) << "seed " << seed;
    accepted += runs ? 1 : 0;
  }
  EXPECT_THAT(accepted, testing::AllOf(testing::Gt(40), testing::Lt(360)));
}

}  // namespace
}  // namespace headrace::schedule
