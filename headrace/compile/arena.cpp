#include "headrace/compile/arena.h"

#include <ATen/ceil_div.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/base/free_ranges.h"

namespace headrace::compile {
namespace {

using Range = FreeRanges::Range;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kHugePage = 2U << 20U;
// Pages that nothing touches cost no memory, so a block has room to spare.
constexpr int64_t kLeastSpareBytes = 64U << 20U;
constexpr int64_t kMostSpareBytes = 1U << 30U;
constexpr int kStepsBeforeShrinking = 8;

}  // namespace

class Arena::Block {
 public:
  explicit Block(int64_t needed)
      : size(at::round_up(needed + std::clamp(needed / 4, kLeastSpareBytes, kMostSpareBytes),
                          kHugePage)),
        free(size),
        memory(static_cast<char*>(
            mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    if (memory == MAP_FAILED)
      fail("Out of memory: the system refuses ", needed,
           " bytes for activations. Use smaller micro-batches.");
    madvise(memory + kHugePage, size - kHugePage, MADV_HUGEPAGE);  // so a small one stays small
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { munmap(memory, size); }

  // Gives the system the whole pages that are free within the range.
  void release(Range within) const {
    const int64_t page = getpagesize();
    for (const Range& range : free.ranges()) {
      if (range.end <= within.begin || range.begin >= within.end) continue;
      const int64_t begin = at::round_up(std::max(range.begin, within.begin - page + 1), page);
      const int64_t end = std::min(range.end, within.end + page - 1) / page * page;
      if (begin < end) madvise(memory + begin, end - begin, MADV_DONTNEED);
    }
  }

  const int64_t size;
  FreeRanges free;
  char* const memory;
};

struct Arena::State {
  struct Allocation {
    std::shared_ptr<State> arena;
    std::shared_ptr<Block> block;
    Range range;
  };

  static void give_back(void* context) {
    const std::unique_ptr<Allocation> own(static_cast<Allocation*>(context));
    State& arena = *own->arena;
    const std::scoped_lock lock(arena.mutex);
    arena.live -= own->range.end - own->range.begin;
    own->block->free.give_back(own->range);
    if (own->block != arena.block) own->block->release(own->range);
  }

  // An old block lasts as long as its tensors, and keeps only their pages.
  void replace_block(std::shared_ptr<Block> next) {
    if (block) block->release({.begin = 0, .end = block->size});
    block = std::move(next);
    used = recently_used = 0;
  }

  Range take(int64_t room, int64_t offset) {
    Range range{.begin = offset, .end = offset + room};
    if (offset == kAnywhere || !block || !block->free.take(range)) {
      std::optional<Range> fit = block ? block->free.best_fit(room, planned) : std::nullopt;
      if (!fit) replace_block(std::make_shared<Block>(std::max(planned + room, live) + room));
      range.begin = fit ? fit->begin : planned;
      range.end = range.begin + room;
      block->free.take(range);
    }
    live += room;
    used = std::max(used, range.end);
    recently_used = std::max(recently_used, range.end);
    return range;
  }

  std::mutex mutex;
  std::shared_ptr<Block> block;
  int64_t planned = 0;
  int64_t live = 0;  // in old blocks too
  int64_t used = 0;
  int64_t recently_used = 0;
  int recent_steps = 0;
};

// The extra line keeps tensors whose size is a power of two out of each other's sets of the cache.
int64_t Arena::room_for(int64_t bytes) { return at::round_up(bytes, kCacheLine) + kCacheLine; }

Arena::Arena() : state_(std::make_shared<State>()) {}

Arena::~Arena() {
  const std::scoped_lock lock(state_->mutex);
  state_->replace_block(nullptr);
}

void Arena::begin_step(int64_t planned, int64_t unplanned) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  if (planned + unplanned > (state.block ? state.block->size : 0))
    state.replace_block(std::make_shared<Block>(planned + unplanned));
  state.planned = planned;
  if (++state.recent_steps < kStepsBeforeShrinking) return;
  const int64_t needed = std::max(state.recently_used, planned + unplanned);
  if (2 * needed < state.used) {
    state.block->release({.begin = needed, .end = state.used});
    state.used = needed;
  }
  state.recently_used = state.recent_steps = 0;
}

c10::DataPtr Arena::allocate_bytes(int64_t bytes, int64_t offset, int64_t within) {
  auto own = std::make_unique<State::Allocation>(state_);
  {
    const std::scoped_lock lock(state_->mutex);
    if (within > 0 && offset != kAnywhere && state_->block) {
      const auto fit = state_->block->free.best_fit(room_for(bytes), offset, offset + within);
      offset = fit ? fit->begin : kAnywhere;
    }
    own->range = state_->take(room_for(bytes), offset);
    own->block = state_->block;
  }
  char* const data = own->block->memory + own->range.begin;
  return {data, own.release(), &State::give_back, c10::kCPU};
}

at::Tensor Arena::allocate(const dispatch::TensorType& type, int64_t offset) {
  if (!type.device.is_cpu()) return dispatch::allocate(type);
  const int64_t bytes = type.extent_bytes();
  return dispatch::tensor_over(
      c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocate_bytes(bytes, offset),
                   c10::GetCPUAllocator(), /*resizable=*/true),
      type);
}

int64_t Arena::bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->used;
}

}  // namespace headrace::compile
