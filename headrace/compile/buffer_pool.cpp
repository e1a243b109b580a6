#include "headrace/compile/buffer_pool.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace headrace::compile {

struct BufferPool::Block {
  c10::DataPtr memory;
  int64_t capacity = 0;
  int64_t bytes = 0;              // that it was last asked for
  int64_t step = 0;               // when it was
  std::shared_ptr<Shelves> home;  // only while in use

  static void give_back(void* context);
};

struct BufferPool::Shelves {
  static constexpr int64_t kMostIdleSteps = 2;

  struct Shelf {
    std::vector<std::unique_ptr<Block>> blocks;
    int64_t step = 0;  // that last asked for its size
  };

  // Makes spare the blocks of the sizes that no step has asked for since then.
  void retire_before(int64_t first) {
    for (auto& [size, shelf] : by_size) {
      if (shelf.step >= first) continue;
      for (std::unique_ptr<Block>& block : shelf.blocks)
        spare.emplace(block->capacity, std::move(block));
    }
    std::erase_if(by_size, [&](const auto& entry) { return entry.second.step < first; });
  }

  // For a size that has no block: another length's, or new memory in place of theirs.
  std::unique_ptr<Block> find(int64_t size) {
    retire_before(step);
    const auto fit = spare.lower_bound(size);
    if (fit != spare.end() && fit->first <= 2 * size) return std::move(spare.extract(fit).mapped());
    for (int64_t freed = 0; freed < size && fit != spare.begin();) {
      const int64_t capacity = spare.extract(std::prev(fit)).key();
      freed += capacity;
      bytes -= capacity;
      dropped += capacity;
    }
    auto block = std::make_unique<Block>(
        Block{.memory = c10::GetCPUAllocator()->allocate(size), .capacity = size});
    bytes += size;
    return block;
  }

  std::mutex mutex;
  std::unordered_map<int64_t, Shelf> by_size;
  std::multimap<int64_t, std::unique_ptr<Block>> spare;  // by capacity
  int64_t step = 0;
  int64_t bytes = 0;
  int64_t dropped = 0;  // since the heap was trimmed
};

void BufferPool::Block::give_back(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  const std::shared_ptr<Shelves> home = std::move(block->home);
  const std::scoped_lock lock(home->mutex);
  home->by_size[block->bytes].blocks.push_back(std::move(block));
}

BufferPool::BufferPool() : shelves_(std::make_shared<Shelves>()) {}

BufferPool::~BufferPool() {
  const std::scoped_lock lock(shelves_->mutex);
  shelves_->by_size.clear();
  shelves_->spare.clear();
}

at::Tensor BufferPool::allocate(const dispatch::TensorType& type) {
  if (!type.device.is_cpu()) return dispatch::allocate(type);
  const int64_t bytes = type.extent_bytes();
  std::unique_ptr<Block> block;
  {
    const std::scoped_lock lock(shelves_->mutex);
    Shelves::Shelf& shelf = shelves_->by_size[bytes];
    shelf.step = shelves_->step;
    if (shelf.blocks.empty()) {
      block = shelves_->find(bytes);
    } else {
      block = std::move(shelf.blocks.back());
      shelf.blocks.pop_back();
    }
    block->bytes = bytes;
    block->step = shelves_->step;
  }
  block->home = shelves_;
  void* data = block->memory.get();
  c10::DataPtr lent(data, block.release(), &Block::give_back, c10::kCPU);
  return dispatch::tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(lent),
                                            c10::GetCPUAllocator(), /*resizable=*/true),
                               type);
}

void BufferPool::age() {
  constexpr int64_t kMostDroppedBytes = 16U << 20U;
  Shelves& all = *shelves_;
  const std::scoped_lock lock(all.mutex);
  const int64_t first = ++all.step - Shelves::kMostIdleSteps;
  all.retire_before(first);
  std::erase_if(all.spare, [&](const auto& entry) {
    if (entry.second->step >= first) return false;
    all.bytes -= entry.first;
    all.dropped += entry.first;
    return true;
  });
  // The holes are too small for the longer batch that has caused them.
  if (all.dropped < kMostDroppedBytes) return;
  all.dropped = 0;
  malloc_trim(0);
}

int64_t BufferPool::bytes() const {
  const std::scoped_lock lock(shelves_->mutex);
  return shelves_->bytes;
}

}  // namespace headrace::compile
