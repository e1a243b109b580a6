#include "headrace/compile/arena_allocator.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <unordered_map>
#include <utility>

namespace headrace::compile {
namespace {

// The C library keeps smaller blocks for reuse.
constexpr size_t kLeastBytes = 32U << 10U;

thread_local Arena* current_arena = nullptr;

// oneDNN frees by address alone, so the arena's blocks are looked up by theirs.
class ArenaAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors outlive static objects.
  static ArenaAllocator& installed() {
    static auto* const allocator = new ArenaAllocator();
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (current_arena == nullptr || bytes < kLeastBytes) return wrapped_->allocate(bytes);
    c10::DataPtr block = current_arena->allocate_bytes(static_cast<int64_t>(bytes));
    void* const data = block.get();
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

ArenaGuard::ArenaGuard(Arena* arena) : outer_(std::exchange(current_arena, arena)) {
  ArenaAllocator::installed();
}

ArenaGuard::~ArenaGuard() { current_arena = outer_; }

}  // namespace headrace::compile
