// CUDA graphs, and their like on other accelerators, behind a header that needs no toolkit.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace headrace::comm {

class DeviceGraph {
 public:
  DeviceGraph() = default;
  DeviceGraph(const DeviceGraph&) = delete;
  DeviceGraph& operator=(const DeviceGraph&) = delete;
  virtual ~DeviceGraph() = default;

  /// Until `end_capture`, what this thread issues to its current stream is recorded and not run.
  /// That may not be the default stream. What it allocates comes from a pool that only captures
  /// use: that of `sibling`, unless it is null.
  virtual void begin_capture(const DeviceGraph* sibling) = 0;
  virtual void end_capture() = 0;
  /// On the current stream.
  virtual void replay() = 0;
};

using GraphMaker = std::function<std::unique_ptr<DeviceGraph>()>;

/// Empty if there are none for that type of device, or `HEADRACE_CUDA_GRAPHS` is 0. LibTorch 2.11
/// has them only behind CUDA's headers, and so needs a `set_graph_maker`.
GraphMaker graph_maker(c10::DeviceType type);
void set_graph_maker(c10::DeviceType type, GraphMaker maker);

/// PyTorch hands the same few streams to everyone, and whatever another thread issued to this one
/// would be captured. So it is among those of high priority, which hardly anyone asks for.
c10::Stream stream_for_captures(c10::Device device);

void release_cached_memory(c10::Device device);

/// All that an accelerator has.
int64_t memory_of_device(c10::Device device);

}  // namespace headrace::comm
