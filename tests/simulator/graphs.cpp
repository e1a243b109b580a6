#include "tests/simulator/graphs.h"

#include <ATen/core/GraphImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/comm/streams.h"
#include "headrace/dispatch/interceptor.h"
#include "tests/simulator/simulator.h"

namespace headrace::simulator {
namespace {

struct PoolBlock {
  std::vector<std::byte> bytes;
  std::atomic<bool> is_free = false;
};

std::atomic<int64_t> captures = 0;
std::atomic<int64_t> replays = 0;
std::atomic<int64_t> operators = 0;
std::atomic<bool> fails_next = false;

class Graph;
thread_local Graph* capturing = nullptr;

class Graph final : public at::GraphImplInterface {
 public:
  explicit Graph(const at::GraphImplArgs& /*arguments*/) {}

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    static std::mutex mutex;
    static auto* const pools = new std::list<std::list<PoolBlock>>();
    TORCH_CHECK(comm::current_stream(c10::kPrivateUse1).id() != 0, "a capture on a default stream");
    const std::scoped_lock lock(mutex);
    pool_id_ = pool.first != 0 ? pool.first : (pools->emplace_back(), pools->size());
    blocks = &*std::next(pools->begin(), static_cast<ptrdiff_t>(pool_id_) - 1);
    capturing = this;
  }

  void capture_end() override {
    capturing = nullptr;
    TORCH_CHECK(!fails_next.exchange(false), "out of memory");
    ++captures;
  }

  void replay() override {
    const dispatch::Bypass bypass;
    ++replays;
    for (const std::function<void()>& kernel : kernels) kernel();
  }

  void instantiate() override {}
  void reset() override { kernels.clear(); }
  [[nodiscard]] c10::MempoolId_t pool() const override { return {pool_id_, 0}; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& /*path*/) override {}

  std::list<PoolBlock>* blocks = nullptr;
  std::vector<std::function<void()>> kernels;

 private:
  size_t pool_id_ = 0;
};

}  // namespace

bool is_capturing() { return capturing != nullptr; }

void outside_capture(c10::function_ref<void()> work) {
  const auto resume =
      c10::make_scope_exit([graph = std::exchange(capturing, nullptr)] { capturing = graph; });
  work();
}

c10::DataPtr allocate_in_pool(size_t bytes, c10::Device device) {
  constexpr std::byte kNotANumber{0xFF};
  std::list<PoolBlock>& blocks = *capturing->blocks;
  auto block = std::ranges::find_if(
      blocks, [&](const PoolBlock& each) { return each.is_free && each.bytes.size() >= bytes; });
  if (block == blocks.end())
    block = blocks.emplace(blocks.end(), std::vector(bytes + 1, kNotANumber));
  block->is_free = false;
  return {block->bytes.data(), &*block,
          [](void* own) { static_cast<PoolBlock*>(own)->is_free = true; }, device};
}

void add_to_graph(std::function<void()> kernel) { capturing->kernels.push_back(std::move(kernel)); }

void note_operator() { ++operators; }

GraphCounts take_graph_counts(bool fail_next_capture) {
  fails_next = fail_next_capture;
  return {.captures = captures.exchange(0),
          .replays = replays.exchange(0),
          .operators = operators.exchange(0)};
}

void register_graphs() {
  at::GraphImplRegistry()->Register(
      c10::DeviceTypeName(c10::kPrivateUse1),
      [](const at::GraphImplArgs& arguments) { return std::make_unique<Graph>(arguments); });
}

}  // namespace headrace::simulator
