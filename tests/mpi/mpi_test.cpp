// A program that starts MPI itself, for three ranks under mpirun.
#include "headrace/comm/mpi.h"

#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include "headrace/comm/collectives.h"

namespace headrace {
namespace {

int sum_over(const Group& group, int own) {
  const at::Tensor total = at::full({100000}, own);
  comm::all_reduce(*group.peers(), total);
  return total.min().item<int>();
}

TEST(Mpi, AGroupOverPartOfTheWorldWorksBesideTheProgramsOwnCalls) {
  const Group world = Group::world().value();
  ASSERT_EQ(world.size(), 3);
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() % 2, world.rank(), &part);
  const Group group = mpi_group(part);
  EXPECT_EQ(group.peers()->world_rank(group.rank()), world.rank());
  int total = world.rank() + 1;
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, part);
  MPI_Comm_free(&part);
  EXPECT_EQ(sum_over(group, world.rank() + 1), total);
  EXPECT_EQ(sum_over(world, world.rank() + 1), 6);
}

TEST(Mpi, RefusesTheNullCommunicator) { EXPECT_THROW(mpi_group(MPI_COMM_NULL), ArgumentError); }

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
