// How a step's program reaches other ranks, be they threads or processes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

namespace headrace::comm {

/// Tensors, or the error that kept their sender from computing them.
struct Message {
  std::vector<at::Tensor> tensors;
  std::shared_ptr<const void> note;  // what the receiver must know about them
  std::string text;                  // or any bytes
  std::exception_ptr error;
  /// Whether a copy to another device may close the gaps in a tensor, and so change its strides.
  bool may_compact = false;
  /// Between devices, what must have happened before the tensors are read.
  std::shared_ptr<const std::vector<c10::Event>> ready;
};

/// Tells apart the messages from one rank to another.
using Tag = uint64_t;

/// One rank's end. A rank may also send to itself.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;

  /// Comes before the `receive` of each message from another rank, in an order that both ends
  /// share.
  virtual void expect(int /*peer*/, Tag /*tag*/) {}
  /// Does not wait for the receiver. The sender must not write to the tensors afterwards.
  virtual void send(int peer, Tag tag, Message message) = 0;
  /// Waits for that message. Those with one peer and tag arrive in the order they were sent.
  virtual Message receive(int peer, Tag tag) = 0;
};

}  // namespace headrace::comm
