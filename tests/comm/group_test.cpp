// Groups without Python. tests/python/distributed has the suite for every transport.
#include "headrace/comm/group.h"

#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include "headrace/comm/mesh.h"
#include "headrace/comm/message.h"
#include "headrace/comm/spawn.h"

namespace headrace::comm {
namespace {

TEST(Group, AMeshOfSpawnedRanksReducesAlongAnAxis) {
  std::vector<int> totals(6);
  spawn(6, [&](int rank) {
    const at::Tensor total = at::full({1}, rank);
    const auto replicas = Mesh({3, 2}, {"dp", "tp"})["dp"].group().communicator();
    replicas->wait(replicas->all_reduce(total));
    totals[rank] = total.item<int>();
  });
  EXPECT_THAT(totals, testing::ElementsAre(6, 9, 6, 9, 6, 9));
  EXPECT_FALSE(Group::world());
}

TEST(Group, AnAbandonedRankKeepsItsErrorAndTheOthersNameIt) {
  spawn(2, [](int rank) {
    const auto peers = Group::world()->communicator();
    const auto wait = [&] { exchange(*peers, {{}}); };
    if (rank == 0) {
      EXPECT_THAT(wait, testing::ThrowsMessage<RankError>("Rank 1 failed: no data"));
    } else {
      peers->abandon(std::make_exception_ptr(ArgumentError("no data")));
      EXPECT_THAT(wait, testing::ThrowsMessage<ArgumentError>("no data"));
    }
  });
}

TEST(Group, AnOrderedBackendWithNoCompanionBlamesThePeerThatItWaitsFor) {
  const Group group = whole_group(std::make_shared<World>(
      World::Setup{.names = {4, 7}, .data = ThreadBackends(2).of(0), .is_ordered = true}));
  EXPECT_THAT([&] { exchange(*group.communicator()->with_timeout(Seconds(0.1)), {{}}); },
              testing::ThrowsMessage<RankError>(testing::StartsWith("Rank 7 has not answered")));
}

TEST(Group, AnErrorTravelsWithoutItsBacktraceAndKeepsItsFirstRank) {
  const std::exception_ptr error = std::make_exception_ptr(c10::Error("bad shape", nullptr));
  EXPECT_EQ(std::string(error_from(5, std::make_exception_ptr(error_from(2, error))).what()),
            "Rank 2 failed: bad shape");
}

}  // namespace
}  // namespace headrace::comm
