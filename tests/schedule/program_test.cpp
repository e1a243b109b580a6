// A step's programs, and the proof that they end under rendezvous.
#include "headrace/schedule/program.h"

#include <algorithm>

#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using Kind = Instruction::Kind;

// The chain of stages and some skips, for the first micro-batches and perhaps forward only.
Step draw_step(std::mt19937& random, const Schedule& schedule, bool has_backward) {
  Step step{.microbatches = draw_between(random, 1, schedule.microbatches()),
            .has_backward = has_backward};
  for (int from = 0; from < schedule.stages(); ++from) {
    for (int to = from + 1; to < std::min(from + 6, schedule.stages()); ++to) {
      if (to > from + 1 && draw_between(random, 0, 3) > 0) continue;
      for (int i = 0; i < step.microbatches; ++i) {
        step.routes.push_back({from, to, i});
        if (has_backward && draw_between(random, 0, 9) > 0) step.routes.push_back({to, from, i});
      }
    }
  }
  std::ranges::shuffle(step.routes, random);
  return step;
}

ptrdiff_t count_of(const Program& program, Kind kind, const Route& route) {
  return std::ranges::count_if(
      program, [&](const Instruction& each) { return each.kind == kind && each.route == route; });
}

TEST(Programs, EveryFamilyWithAnySkipsGetsOnesThatEnd) {
  for (const std::string_view name : names()) {
    for (int seed = 0; seed < 40; ++seed) {
      SCOPED_TRACE(concat(name, ", seed ", seed));
      std::mt19937 random(seed);
      const int ranks = draw_between(random, 1, 5);
      const Schedule schedule = make_schedule(name, ranks, draw_between(random, 1, 9));
      Step step = draw_step(random, schedule, seed % 4 > 0);
      const std::vector<Program> programs = assemble(schedule, step);
      EXPECT_NO_THROW(verify_programs({programs}));
      for (const Route& route : step.routes) {
        const int from = schedule.rank_of(route.from);
        const int to = schedule.rank_of(route.to);
        ASSERT_EQ(count_of(programs[from], Kind::send, route), from != to ? 1 : 0);
        ASSERT_EQ(count_of(programs[to], Kind::wait, route), from != to ? 1 : 0);
      }
      std::ranges::shuffle(step.routes, random);
      EXPECT_EQ(assemble(schedule, step), programs);
    }
  }
}

// Some actions get one with their shards, and some one with their replicas.
void draw_collectives(std::mt19937& random, const Schedule& schedule, Step& step) {
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const Action& action : runs_of(schedule, rank, step)) {
      for (const auto axis : {Collective::Axis::shards, Collective::Axis::replicas}) {
        if (draw_between(random, 0, 2) == 0)
          step.collectives.push_back({.action = action, .axis = axis});
      }
    }
  }
}

// Each replica has micro-batches and skips of its own.
TEST(Programs, EveryFamilyEndsOnMeshesOf512Ranks) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (const std::string_view name : names()) {
    for (const auto& [ranks, microbatches] : {std::pair(4, 8), {32, 64}, {512, 16}}) {
      SCOPED_TRACE(concat(name, " on ", ranks));
      const Schedule schedule = make_schedule(name, ranks, microbatches);
      const int shards = ranks < 512 ? 2 : 1;
      std::vector<Step> replicas(512 / ranks / shards);
      for (Step& step : replicas) step = draw_step(random, schedule, true);
      Step joint = joint_step(replicas);
      draw_collectives(random, schedule, joint);
      const std::vector<Program> of_all = assemble(schedule, joint);
      std::vector<std::vector<Program>> mesh;
      for (const Step& step : replicas) {
        std::vector<Program> own = of_all;
        narrow_programs(own, step);
        mesh.insert(mesh.end(), shards, own);
      }
      EXPECT_NO_THROW(verify_programs(mesh, shards));
    }
  }
}

std::vector<Program> programs_of_1f1b() {
  return assemble(make_schedule("1f1b", 2, 2),
                  {.microbatches = 2,
                   .routes = {{0, 1, 0}, {0, 1, 1}, {1, 0, 0}, {1, 0, 1}},
                   .collectives = {{.action = {1, Pass::weight_gradient, 1}, .bucket = 0}}});
}

TEST(Programs, AReceiveIsIssuedBeforeTheSendOfAnEarlierAction) {
  EXPECT_EQ(
      join(programs_of_1f1b()[1], "; "),
      "Recv 0F0->1F0 from rank 0; Wait 0F0->1F0; Recv 0F1->1F1 from rank 0; Run 1F0; Run 1I0; "
      "Send 1I0->0I0 to rank 0; Run 1W0; Wait 0F1->1F1; Run 1F1; Run 1I1; "
      "Send 1I1->0I1 to rank 0; Run 1W1; AllReduce bucket 0 over replicas");
}

std::string refusal_after(const std::function<void(Program&)>& spoil) {
  std::vector<Program> programs = programs_of_1f1b();
  spoil(programs[1]);
  return refusal_of([&] { verify_programs({programs, programs_of_1f1b()}); });
}

TEST(Programs, RefusesTheOrderOfTheActionsIn1f1b) {
  EXPECT_EQ(refusal_after([](Program& own) { std::rotate(&own[2], &own[3], &own[7]); }),
            "Step program: deadlock, since rank 0 is at \"Send 0F1->1F1 to rank 1\", rank 1 is at "
            "\"Send 1I0->0I0 to rank 0\".");
}

TEST(Programs, RefusesASendBeforeItsRunAndARunBeforeItsWait) {
  EXPECT_EQ(refusal_after([](Program& own) { std::swap(own[4], own[5]); }),
            "Step program: on rank 1, \"Send 1I0->0I0 to rank 0\" is out of order.");
  EXPECT_EQ(refusal_after([](Program& own) { std::swap(own[7], own[8]); }),
            "Step program: on rank 1, \"Wait 0F1->1F1\" is out of order.");
}

TEST(Programs, RefusesAnAllReduceThatOneReplicaLeavesOut) {
  EXPECT_EQ(
      refusal_after([](Program& own) { own.pop_back(); }),
      "Step program: deadlock, since rank 3 is at \"AllReduce bucket 0 over replicas\", rank 1 has "
      "ended.");
}

// Two of four ranks take their two collectives in the other order.
TEST(Programs, RefusesCollectivesThatCloseACycleBetweenShardsAndReplicas) {
  const Instruction across{.kind = Kind::collective};
  const Instruction within{.kind = Kind::collective,
                           .collective = {.axis = Collective::Axis::shards}};
  const std::vector<Program> usual{{across, within}};
  const std::vector<Program> other{{within, across}};
  EXPECT_NO_THROW(verify_programs({usual, other, usual, other}, 2));
  EXPECT_THAT(refusal_of([&] { verify_programs({other, usual, usual, other}, 2); }),
              testing::HasSubstr("rank 0 is at \"AllReduce over shards\", rank 1 is at "
                                 "\"AllReduce over replicas\", rank 3 is at"));
}

TEST(Programs, RefusesARouteThatIsOutOfPlace) {
  EXPECT_THAT(refusal_of([] { assemble(make_schedule("gpipe", 3, 1), {.routes = {{0, 3, 0}}}); }),
              testing::HasSubstr("does not join two stages"));
}

}  // namespace
}  // namespace headrace::schedule
