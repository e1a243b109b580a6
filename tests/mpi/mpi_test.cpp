// A program that starts MPI itself, for three ranks under mpirun.
#include "headrace/comm/mpi.h"

#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include <atomic>

#include "headrace/comm/message.h"

namespace headrace {
namespace {

int sum_over(const Group& group, int own) {
  const at::Tensor total = at::full({100000}, own, c10::kFloat);
  group.communicator()->wait(group.communicator()->all_reduce(total));
  return total.min().item<int>();
}

TEST(Mpi, AGroupOverPartOfTheWorldWorksBesideTheProgramsOwnCalls) {
  const Group world = Group::world().value();
  ASSERT_EQ(world.size(), 3);
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() % 2, world.rank(), &part);
  const Group group = mpi_group(part);
  EXPECT_EQ(group.communicator()->world_rank(group.rank()), world.rank());
  int total = world.rank() + 1;
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, part);
  MPI_Comm_free(&part);
  EXPECT_EQ(sum_over(group, world.rank() + 1), total);
  EXPECT_EQ(sum_over(world, world.rank() + 1), 6);
}

TEST(Mpi, SomeRanksGetACommunicatorOfTheirOwn) {
  const Group world = Group::world().value();
  if (world.rank() == 1) return;
  EXPECT_EQ(sum_over(world.subgroup({2, 0}), world.rank() + 1), 4);
}

TEST(Mpi, RefusesTheNullCommunicator) { EXPECT_THROW(mpi_group(MPI_COMM_NULL), ArgumentError); }

TEST(Mpi, RefusesAnIntercommunicatorAndTakesItsMerger) {
  const int rank = Group::world().value().rank();
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Comm merged = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &part);
  MPI_Intercomm_create(part, 0, MPI_COMM_WORLD, 1 - (rank % 2), 0, &bridge);
  MPI_Intercomm_merge(bridge, rank % 2, &merged);
  EXPECT_THAT([&] { mpi_group(bridge); },
              testing::ThrowsMessage<ArgumentError>(testing::HasSubstr("MPI_Intercomm_merge")));
  EXPECT_EQ(sum_over(mpi_group(merged), rank + 1), 6);
  for (MPI_Comm* each : {&merged, &bridge, &part}) MPI_Comm_free(each);
}

// MPI has only so many. It copies this attribute to a duplicate, and deletes it with each.
TEST(Mpi, TheDuplicatesOfGroupsThatAreGoneAreFreed) {
  static std::atomic<int> freed = 0;
  const auto count = [](MPI_Comm, int, void*, void*) {
    ++freed;
    return MPI_SUCCESS;
  };
  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_WORLD, key, nullptr);
  for (int round = 0; round < 4; ++round) {
    EXPECT_EQ(sum_over(mpi_group(MPI_COMM_WORLD), 1), 3);
    EXPECT_EQ(freed, round);
  }
  MPI_Comm_delete_attr(MPI_COMM_WORLD, key);
}

}  // namespace
}  // namespace headrace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  testing::InitGoogleTest(&argc, argv);
  const int failed = RUN_ALL_TESTS();
  MPI_Finalize();
  return failed;
}
