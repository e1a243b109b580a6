// The little that we need of an engine such as Gloo, NCCL or MPI, and the lines built on it.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "headrace/comm/line.h"

namespace headrace::comm {

/// A send or a receive that has been posted.
class Pending {
 public:
  Pending() = default;
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  virtual ~Pending() = default;

  /// Has no time limit. Throws if the peer is lost or the wire is cut.
  virtual void wait() = 0;
};

/// Moves vectors of bytes, none empty. Each send to a peer meets its next receive. Any thread may
/// call these, and they do not block.
class Wire {
 public:
  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  /// Where the bytes must be.
  [[nodiscard]] virtual c10::Device device() const { return c10::kCPU; }
  virtual std::shared_ptr<Pending> send(int peer, const at::Tensor& bytes) = 0;
  virtual std::shared_ptr<Pending> receive(int peer, const at::Tensor& bytes) = 0;
  /// Ends every wait, now and later, as far as the engine can.
  virtual void cut() = 0;
};

/// Keeps a receive posted for every peer. The wire must be on the CPU, let sends and receives be
/// pending at once, and let a send be shorter than its receive.
std::unique_ptr<Line> duplex_line(std::shared_ptr<Wire> wire, int rank, int ranks);

/// Has one operation pending for each peer at most, and so works on any wire.
std::unique_ptr<Line> ordered_line(std::shared_ptr<Wire> wire, int ranks);

}  // namespace headrace::comm
