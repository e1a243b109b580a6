// What the simulator's operators need from its devices, memory and generators.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

#include "tests/simulator/ordering.h"

namespace headrace::simulator {

/// Allocates on this thread's current device and stream.
c10::Allocator* allocator();

/// Null for memory that is not the simulator's.
Block* block_of(const c10::DataPtr& pointer);

/// The CPU generator inside one of the simulator's.
at::Generator host_generator(const at::Generator& generator);

void register_operators();

}  // namespace headrace::simulator
