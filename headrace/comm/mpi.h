// Groups over MPI, for a program that uses MPI itself. It links Headrace::mpi. Any other program
// just calls `Group::world()` under mpirun.
#pragma once

#include <mpi.h>

#include "headrace/comm/group.h"

namespace headrace {

/// Every rank of the communicator calls it. The group talks over a duplicate, and may be used
/// until `MPI_Finalize`. Throws `Error` unless MPI was initialised with `MPI_THREAD_MULTIPLE`.
Group mpi_group(MPI_Comm communicator);

}  // namespace headrace
