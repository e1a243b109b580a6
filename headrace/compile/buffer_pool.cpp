#include "headrace/compile/buffer_pool.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace headrace::compile {

struct BufferPool::Block {
  c10::DataPtr memory;
  int64_t bytes = 0;
  std::shared_ptr<Shelves> home;  // only while in use

  static void give_back(void* context);
};

struct BufferPool::Shelves {
  static constexpr int kMostIdleSteps = 2;

  struct Shelf {
    std::vector<std::unique_ptr<Block>> blocks;
    int idle_steps = 0;
  };

  std::mutex mutex;
  std::unordered_map<int64_t, Shelf> by_size;
  int64_t bytes = 0;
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
}

at::Tensor BufferPool::allocate(const dispatch::TensorType& type) {
  if (!type.device.is_cpu()) return dispatch::allocate(type);
  const int64_t bytes = type.extent_bytes();
  std::unique_ptr<Block> block;
  {
    const std::scoped_lock lock(shelves_->mutex);
    Shelves::Shelf& shelf = shelves_->by_size[bytes];
    shelf.idle_steps = 0;
    if (shelf.blocks.empty()) {
      block = std::make_unique<Block>(
          Block{.memory = c10::GetCPUAllocator()->allocate(bytes), .bytes = bytes});
      shelves_->bytes += bytes;
    } else {
      block = std::move(shelf.blocks.back());
      shelf.blocks.pop_back();
    }
  }
  block->home = shelves_;
  void* data = block->memory.get();
  c10::DataPtr lent(data, block.release(), &Block::give_back, c10::kCPU);
  return dispatch::tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(lent),
                                            c10::GetCPUAllocator(), /*resizable=*/true),
                               type);
}

void BufferPool::age() {
  const std::scoped_lock lock(shelves_->mutex);
  for (auto& [size, shelf] : shelves_->by_size) ++shelf.idle_steps;
  std::erase_if(shelves_->by_size, [&](const auto& entry) {
    const auto& [size, shelf] = entry;
    if (shelf.idle_steps <= Shelves::kMostIdleSteps) return false;
    shelves_->bytes -= size * std::ssize(shelf.blocks);
    return true;
  });
}

int64_t BufferPool::bytes() const {
  const std::scoped_lock lock(shelves_->mutex);
  return shelves_->bytes;
}

}  // namespace headrace::compile
