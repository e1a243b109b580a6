// Has ATen's CPU kernels take their results and workspaces from an arena. The C library would give
// such large blocks back to the system, and each step would fault their pages in again.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>

#include "headrace/compile/arena.h"

namespace headrace::compile {

/// For this thread, while it lives. The first one wraps PyTorch's CPU allocator, which still serves
/// everything else.
class ArenaGuard {
 public:
  /// Smaller blocks are left to the C library, which keeps those for reuse.
  static constexpr int64_t kLeastBytes = 32U << 10U;
  static constexpr int kUnknown = -1;

  /// The place that a memory plan has for one of an operator's results, or for its workspace.
  struct Reservation {
    int64_t bytes = 0;
    int64_t offset = Arena::kAnywhere;
    int allocation = kUnknown;   // which of them gets it, or else the first of that size
    const void* data = nullptr;  // once one has
  };

  /// With null, allocations are PyTorch's own again. It refers to all three.
  explicit ArenaGuard(Arena* arena, std::span<Reservation> reservations = {},
                      const Reservation* workspace = nullptr);
  ArenaGuard(const ArenaGuard&) = delete;
  ArenaGuard& operator=(const ArenaGuard&) = delete;
  ~ArenaGuard();

  /// The number of the last allocation at that address, or `kUnknown`.
  [[nodiscard]] int allocation_at(const void* data) const;
  /// Null if that is left to PyTorch.
  c10::DataPtr allocate(int64_t bytes);

 private:
  Arena* arena_;
  std::span<Reservation> reservations_;
  const Reservation* workspace_;
  c10::SmallVector<const void*, 8> allocations_;
  ArenaGuard* outer_;
};

}  // namespace headrace::compile
