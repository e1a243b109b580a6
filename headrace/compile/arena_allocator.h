// Has ATen's CPU kernels take their results and workspaces from an arena. The C library would give
// such large blocks back to the system, and each step would fault their pages in again.
#pragma once

#include "headrace/compile/arena.h"

namespace headrace::compile {

/// For this thread, while it lives. The first one wraps PyTorch's CPU allocator, which still serves
/// everything else.
class ArenaGuard {
 public:
  /// With null, allocations are PyTorch's own again.
  explicit ArenaGuard(Arena* arena);
  ArenaGuard(const ArenaGuard&) = delete;
  ArenaGuard& operator=(const ArenaGuard&) = delete;
  ~ArenaGuard();

 private:
  Arena* outer_;
};

}  // namespace headrace::compile
