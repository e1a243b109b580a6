// Ranks as threads that share no tensors, and so behave as processes do.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/comm/backend.h"
#include "headrace/comm/group.h"

namespace headrace::comm {

// A c10d backend for ranks that are threads of this process. It has sends and receives only, and as
// in Gloo and NCCL a send ends when it has been received.

class ThreadBackends {
 public:
  explicit ThreadBackends(int ranks);

  [[nodiscard]] BackendPointer of(int rank) const;
  /// From now on, what waits for that rank throws this.
  void close(int rank, const RankError& error) const;

  struct Mailbox;

 private:
  std::shared_ptr<std::vector<Mailbox>> mailboxes_;
};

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
