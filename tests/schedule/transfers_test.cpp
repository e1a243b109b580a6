// The order of a step's messages, and the proof that it ends under rendezvous.
#include "headrace/schedule/transfers.h"

#include <algorithm>

#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using Orders = std::vector<std::vector<Route>>;

// The chain of stages and some skips, for the first micro-batches and perhaps forward only.
std::vector<Route> draw_routes(std::mt19937& random, const Schedule& schedule) {
  const int microbatches = draw_between(random, 1, schedule.microbatches() * 2);
  const bool has_backward = draw_between(random, 0, 3) > 0;
  std::vector<Route> routes;
  for (int from = 0; from < schedule.stages(); ++from) {
    for (int to = from + 1; to < schedule.stages(); ++to) {
      if (to > from + 1 && draw_between(random, 0, 3) > 0) continue;
      for (int i = 0; i < std::min(microbatches, schedule.microbatches()); ++i) {
        routes.push_back({from, to, i});
        if (has_backward && draw_between(random, 0, 9) > 0) routes.push_back({to, from, i});
      }
    }
  }
  std::ranges::shuffle(routes, random);
  return routes;
}

TEST(Transfers, EveryFamilyWithAnySkipsGetsAnOrderThatEnds) {
  for (const std::string_view name : names()) {
    for (int seed = 0; seed < 40; ++seed) {
      SCOPED_TRACE(concat(name, ", seed ", seed));
      std::mt19937 random(seed);
      const int ranks = draw_between(random, 1, 5);
      const Schedule schedule = make_schedule(name, ranks, draw_between(random, 1, 9));
      std::vector<Route> routes = draw_routes(random, schedule);
      const Orders order = order_transfers(schedule, routes);
      EXPECT_NO_THROW(verify_transfers(schedule, order));
      for (const Route& route : routes) {
        const int from = schedule.rank_of(route.from);
        const int to = schedule.rank_of(route.to);
        ASSERT_EQ(std::ranges::count(order[from], route), from != to ? 1 : 0);
        ASSERT_EQ(std::ranges::count(order[to], route), from != to ? 1 : 0);
      }
      std::ranges::shuffle(routes, random);
      EXPECT_EQ(order_transfers(schedule, routes), order);
    }
  }
}

TEST(Transfers, AReceiveIsPostedBeforeTheSendOfAnEarlierAction) {
  const Orders order =
      order_transfers(make_schedule("1f1b", 2, 2), {{0, 1, 0}, {0, 1, 1}, {1, 0, 0}, {1, 0, 1}});
  EXPECT_EQ(order[1], (std::vector<Route>{{0, 1, 0}, {0, 1, 1}, {1, 0, 0}, {1, 0, 1}}));
}

TEST(Transfers, RefusesTheOrderOfTheActionsIn1f1b) {
  const Orders naive{{{0, 1, 0}, {0, 1, 1}, {1, 0, 0}, {1, 0, 1}},
                     {{0, 1, 0}, {1, 0, 0}, {0, 1, 1}, {1, 0, 1}}};
  EXPECT_EQ(refusal_of([&] { verify_transfers(make_schedule("1f1b", 2, 2), naive); }),
            "Transfers: ranks 0 and 1 do not match. Transfer 1 between them is 0F1->1F1 on rank 0 "
            "and 1I0->0I0 on rank 1.");
}

TEST(Transfers, RefusesACycleOfPairsThatEachMatch) {
  const Orders order{{{0, 2, 0}, {0, 1, 0}}, {{0, 1, 0}, {1, 2, 0}}, {{1, 2, 0}, {0, 2, 0}}};
  EXPECT_EQ(refusal_of([&] { verify_transfers(make_schedule("gpipe", 3, 1), order); }),
            "Transfers: deadlock, since rank 0 waits at 0F0->2F0 for rank 2, rank 2 waits at "
            "1F0->2F0 for rank 1, rank 1 waits at 0F0->1F0 for rank 0.");
}

TEST(Transfers, RefusesASendBeforeTheReceiveThatItNeeds) {
  const std::vector<Route> backward_first{{1, 0, 0}, {0, 1, 0}};
  EXPECT_EQ(refusal_of([&] {
              verify_transfers(make_schedule("gpipe", 2, 1), {backward_first, backward_first});
            }),
            "Transfers: deadlock. Rank 1 must first send 1I0->0I0, but its action 1F0 waits for a "
            "later transfer.");
}

TEST(Transfers, RefusesRoutesThatAreOutOfPlace) {
  const Schedule schedule = make_schedule("gpipe", 3, 1);
  const auto refusal = [&](const Orders& order) {
    return refusal_of([&] { verify_transfers(schedule, order); });
  };
  EXPECT_THAT(refusal({{}, {}}), testing::HasSubstr("2 lists for 3 ranks"));
  EXPECT_THAT(refusal({{{0, 3, 0}}, {}, {}}), testing::HasSubstr("does not join two stages"));
  EXPECT_THAT(refusal({{{1, 2, 0}}, {}, {}}), testing::HasSubstr("goes from rank 1 to rank 2"));
  EXPECT_THAT(refusal({{{0, 1, 0}}, {}, {}}), testing::HasSubstr("missing on rank 1"));
}

}  // namespace
}  // namespace headrace::schedule
