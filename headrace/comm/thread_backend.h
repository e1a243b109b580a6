// A c10d backend for ranks that are threads of this process. It has sends and receives only, and as
// in Gloo and NCCL a send ends when it has been received.
#pragma once

#include <memory>
#include <vector>

#include "headrace/comm/backend.h"
#include "headrace/comm/group.h"

namespace headrace::comm {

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

}  // namespace headrace::comm
