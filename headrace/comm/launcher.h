// Joins the processes that mpirun or srun started. MPI is loaded only then, from a library of its
// own.
#pragma once

#include <optional>

#include "headrace/comm/group.h"

namespace headrace::comm {

/// Nothing if no launcher started this process. Throws `Error` for one that it cannot join.
std::optional<Group> launched_group();

/// This process's number among those that its launcher started on this machine.
std::optional<int> local_rank();

/// Whether Headrace was built with it.
bool has_mpi();

}  // namespace headrace::comm
