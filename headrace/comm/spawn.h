// Ranks as threads that share no tensors, and so behave as processes do.
#pragma once

#include <functional>
#include <optional>

#include "headrace/comm/group.h"

namespace headrace::comm {

struct SpawnOptions {
  /// Whether to drive their backend as NCCL must be driven.
  bool is_ordered = false;
  /// Called after an interrupt, to stop the ranks that are not waiting.
  std::function<void()> on_interrupt;
};

void spawn_with(int ranks, const std::function<void(int)>& main, const SpawnOptions& options);

/// Nothing but on a thread of `spawn`.
std::optional<Group> spawned_group();

}  // namespace headrace::comm
