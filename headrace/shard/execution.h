// Runs an operator on shards: moves its operands, calls it, and wraps or writes back what it made.
#pragma once

#include "headrace/shard/call.h"

namespace headrace::shard {

Plan plan_execution(const ShardedCall& call, const Recipe& recipe,
                    const layout::Solution& solution);

}  // namespace headrace::shard
