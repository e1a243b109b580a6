// The worlds of processes that this one has joined. It leaves them when it exits.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>

#include "headrace/comm/world.h"

namespace headrace::comm {

/// The world that was joined under `key`, or else a new one. A world outlives its groups, since
/// peers may hold theirs for longer. A later call leaves it if it has no group and `may_return`
/// says that nobody will ask for it again.
std::shared_ptr<World> join_world(const void* key, std::function<bool()> may_return,
                                  c10::function_ref<World::Setup()> setup);

/// With the error that ends this process, if any.
void leave_worlds(const std::exception_ptr& error = nullptr);

/// Whether one that it has left was broken, so that some peer may never answer again.
bool has_left_a_broken_world();

}  // namespace headrace::comm
