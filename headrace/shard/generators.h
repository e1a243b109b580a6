// Lets all ranks of a mesh draw the numbers that the first rank's generator would give.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <string>

#include "headrace/shard/grid.h"

namespace headrace::shard {

/// `draw` gets a copy of the first rank's `generator`. Afterwards that has moved on, once, and so
/// has each other rank's that stood at the same place.
void draw_together(const Grid& grid, const std::string& purpose, at::Generator generator,
                   c10::function_ref<void(const at::Generator&)> draw);

}  // namespace headrace::shard
