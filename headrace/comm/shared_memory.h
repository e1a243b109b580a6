// A c10d backend for processes on one machine, with sends and receives only. A small message takes
// a few microseconds through it, and a few hundred through Gloo's sockets.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "headrace/comm/backend.h"

namespace headrace::comm {

/// Throws `ArgumentError` if `HEADRACE_SHARED_MEMORY` is neither 0 nor 1.
bool may_share_memory();

/// Gives each rank's vector of bytes, of which all have one size.
using Gather = c10::function_ref<std::vector<at::Tensor>(const at::Tensor& own)>;

/// Null on all ranks, unless each can map the memory of every other.
BackendPointer join_shared_memory(int rank, int ranks, Gather gather);

}  // namespace headrace::comm
