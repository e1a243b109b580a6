// Gives a plain run of the whole batch the random numbers that its micro-batches have drawn.
#pragma once

#include <map>
#include <vector>

#include "headrace/dispatch/seeding.h"
#include "headrace/shard/partition.h"

namespace headrace::pipeline {

/// Refers to `draws`.
dispatch::Seeding::Divide divide_draws(const std::map<uint64_t, shard::Draw>& draws, uint64_t seed);

/// For micro-batches of these rows, where no graph says how each operator was split. That is taken
/// to be along its first dimension whose size is a multiple of their total.
dispatch::Seeding::Divide divide_draws(const std::vector<int64_t>& rows, uint64_t seed);

}  // namespace headrace::pipeline
