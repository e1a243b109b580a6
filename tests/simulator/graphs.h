// The simulator's graphs. As CUDA's, they hold addresses, run nothing while they are captured, and
// share a pool whose memory is given out again as soon as it is freed.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include <functional>

namespace headrace::simulator {

/// On this thread.
bool is_capturing();
void outside_capture(c10::function_ref<void()> work);

// While it is:
c10::DataPtr allocate_in_pool(size_t bytes, c10::Device device);
void add_to_graph(std::function<void()> kernel);

/// One has run in no graph.
void note_operator();

void register_graphs();

}  // namespace headrace::simulator
