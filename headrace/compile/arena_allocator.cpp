#include "headrace/compile/arena_allocator.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace headrace::compile {
namespace {

thread_local ArenaGuard* current_guard = nullptr;

// oneDNN frees by address alone, so the arena's blocks are looked up by theirs.
class ArenaAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors outlive static objects.
  static ArenaAllocator& installed() {
    static auto* const allocator = new ArenaAllocator();
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = current_guard != nullptr
                             ? current_guard->allocate(static_cast<int64_t>(bytes))
                             : c10::DataPtr();
    void* const data = block.get();
    if (data == nullptr) return wrapped_->allocate(bytes);
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(data, std::move(block));
    return {data, data, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  ArenaAllocator() : wrapped_(c10::GetCPUAllocator()) { c10::SetCPUAllocator(this); }

  static void release(void* data) {
    ArenaAllocator& self = installed();
    std::unique_lock lock(self.mutex_);
    const auto block = self.blocks_.extract(data);
    lock.unlock();
    if (!block) self.wrapped_->raw_deallocate(data);
  }

  c10::Allocator* const wrapped_;
  std::mutex mutex_;
  std::unordered_map<void*, c10::DataPtr> blocks_;
};

}  // namespace

ArenaGuard::ArenaGuard(Arena* arena, std::span<Reservation> reservations,
                       const Reservation* workspace)
    : arena_(arena),
      reservations_(reservations),
      workspace_(workspace),
      outer_(std::exchange(current_guard, this)) {
  ArenaAllocator::installed();
}

ArenaGuard::~ArenaGuard() { current_guard = outer_; }

int ArenaGuard::allocation_at(const void* data) const {
  int last = static_cast<int>(allocations_.size()) - 1;
  while (last != kUnknown && allocations_[last] != data) --last;
  return last;
}

c10::DataPtr ArenaGuard::allocate(int64_t bytes) {
  if (arena_ == nullptr || bytes < kLeastBytes) return {};
  const auto own = std::ranges::find_if(reservations_, [&](const Reservation& each) {
    return each.bytes == bytes && each.data == nullptr &&
           (each.allocation == kUnknown || each.allocation == std::ssize(allocations_));
  });
  c10::DataPtr block;
  if (own != reservations_.end()) {
    block = arena_->allocate_bytes(bytes, own->offset);
    own->data = block.get();
  } else {
    const Reservation spare = workspace_ != nullptr ? *workspace_ : Reservation();
    block = arena_->allocate_bytes(bytes, spare.offset, spare.bytes);
  }
  allocations_.push_back(block.get());
  return block;
}

}  // namespace headrace::compile
