// Groups without Python. tests/python/distributed has the suite for every transport.
#include "headrace/comm/group.h"

#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include "headrace/comm/collectives.h"
#include "headrace/comm/memory_wire.h"
#include "headrace/comm/mesh.h"
#include "headrace/comm/world.h"

namespace headrace::comm {
namespace {

TEST(Group, AMeshOfSpawnedRanksReducesAlongAnAxis) {
  std::vector<int> totals(6);
  spawn(6, [&](int rank) {
    const at::Tensor total = at::full({}, rank);
    all_reduce(*Mesh({3, 2}, {"dp", "tp"})["dp"].group().peers(), total);
    totals[rank] = total.item<int>();
  });
  EXPECT_THAT(totals, testing::ElementsAre(6, 9, 6, 9, 6, 9));
  EXPECT_FALSE(Group::world());
}

TEST(Group, AnAbandonedRankKeepsItsErrorAndTheOthersNameIt) {
  spawn(2, [](int rank) {
    const std::shared_ptr<Peers> peers = Group::world()->peers();
    const auto wait = [&] { peers->receive(1 - rank, 0); };
    if (rank == 0) {
      EXPECT_THAT(wait, testing::ThrowsMessage<RankError>("Rank 1 failed: no data"));
    } else {
      peers->abandon(std::make_exception_ptr(ArgumentError("no data")));
      EXPECT_THAT(wait, testing::ThrowsMessage<ArgumentError>("no data"));
    }
  });
}

TEST(Group, AnOrderedLineWithNoCompanionBlamesThePeerThatItWaitsFor) {
  const auto world = std::make_shared<World>(
      World::Setup{.names = {4, 7}, .line = ordered_line(memory_wires(2).front(), 2)});
  EXPECT_THAT([&] { world->receive(1, 0, Seconds(0.1)); },
              testing::ThrowsMessage<RankError>(testing::StartsWith("Rank 7 has not answered")));
  world->leave();
}

TEST(Group, AnErrorTravelsWithoutItsBacktraceAndKeepsItsFirstRank) {
  const std::exception_ptr error = std::make_exception_ptr(c10::Error("bad shape", nullptr));
  EXPECT_EQ(describe(error_from(5, error_from(2, error))), "Rank 2 failed: bad shape");
}

}  // namespace
}  // namespace headrace::comm
