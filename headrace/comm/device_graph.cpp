#include "headrace/comm/device_graph.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "headrace/base/environment.h"

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define HEADRACE_LIBTORCH_HAS_GRAPHS
#endif

namespace headrace::comm {
namespace {

#ifdef HEADRACE_LIBTORCH_HAS_GRAPHS
class LibTorchGraph final : public DeviceGraph {
 public:
  explicit LibTorchGraph(c10::DeviceType type) : graph_(at::create_graph_impl(type)) {}

  // Other ranks' threads, and NCCL's watchdog, go on meanwhile.
  void begin_capture(const DeviceGraph* sibling) override {
    const auto* other = dynamic_cast<const LibTorchGraph*>(sibling);
    graph_->capture_begin(other != nullptr ? other->graph_->pool() : c10::MempoolId_t(),
                          at::GraphCaptureMode::ThreadLocal);
  }
  void end_capture() override { graph_->capture_end(); }
  void replay() override { graph_->replay(); }

 private:
  std::unique_ptr<at::GraphImplInterface> graph_;
};
#endif

std::mutex graph_mutex;

// Never destroyed, since a maker may hold Python's objects.
std::map<c10::DeviceType, GraphMaker>& graph_makers() {
  static auto* const all = std::make_unique<std::map<c10::DeviceType, GraphMaker>>().release();
  return *all;
}

}  // namespace

GraphMaker graph_maker(c10::DeviceType type) {
  if (!is_switched_on("HEADRACE_CUDA_GRAPHS", "launch each kernel on its own")) return {};
  const std::scoped_lock lock(graph_mutex);
  if (graph_makers().contains(type)) return graph_makers()[type];
#ifdef HEADRACE_LIBTORCH_HAS_GRAPHS
  if (at::has_graph_impl(type)) return [type] { return std::make_unique<LibTorchGraph>(type); };
#endif
  return {};
}

void set_graph_maker(c10::DeviceType type, GraphMaker maker) {
  const std::scoped_lock lock(graph_mutex);
  graph_makers()[type] = std::move(maker);
}

c10::Stream stream_for_captures(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device, /*priority=*/-1);
}

void release_cached_memory(c10::Device device) {
  c10::getDeviceAllocator(device.type())->emptyCache();
}

int64_t memory_of_device(c10::Device device) {
  static std::unordered_map<c10::Device, int64_t> known;
  const std::scoped_lock lock(graph_mutex);
  if (!known.contains(device)) {
    known[device] = static_cast<int64_t>(
        c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second);
  }
  return known[device];
}

}  // namespace headrace::comm
