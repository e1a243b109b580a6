// The one way in which the ranks of a mesh talk. Every message says what it is for, so ranks that
// have come apart get an error and do not wait.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/shard/grid.h"

namespace headrace::shard {

using TensorList = std::vector<at::Tensor>;

/// Gives each rank its list, or all the only one, and returns theirs. Throws `ArgumentError` on
/// every rank unless all give the same `purpose`, and their `plain` operands have been alike.
std::vector<TensorList> checked_exchange(comm::Communicator& peers, const std::string& purpose,
                                         std::vector<TensorList> lists,
                                         PlainOperands* plain = nullptr);

/// An exchange over the whole mesh, of one small list for all. Throws `CaptureError` in a capture,
/// during which other ranks may be unable to answer.
std::vector<TensorList> checked_all_gather(const Grid& grid, const std::string& purpose,
                                           const TensorList& list = {});

/// Runs work that may wait for other ranks.
void communicate(c10::function_ref<void()> work);

/// `around` runs all such work. Python lets go of its interpreter's lock in it.
void set_communication_wrapper(void (*around)(c10::function_ref<void()>));

// Lets all ranks of a mesh draw the numbers that the first rank's generator would give.

/// `draw` gets a copy of the first rank's `generator`. Afterwards that has moved on, once, and so
/// has each other rank's that stood at the same place.
void draw_together(const Grid& grid, const std::string& purpose, at::Generator generator,
                   c10::function_ref<void(const at::Generator&)> draw);

}  // namespace headrace::shard
