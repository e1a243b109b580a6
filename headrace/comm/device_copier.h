// Carries messages between ranks on different devices, beside their computation.
//
//   sender's stream     compute --+---------------- compute ...
//                                 | event
//   both side streams             +-- copy --+
//                                            | event
//   receiver's stream   compute ... ---------+-- compute
#pragma once

#include <deque>
#include <vector>

#include "headrace/comm/streams.h"
#include "headrace/comm/transport.h"

namespace headrace::comm {

/// One rank's. Ranks must agree on each device's current stream, so that a tensor which stays on
/// its device needs no ordering. A CPU tensor that a rank on an accelerator sends stays on the CPU.
class DeviceCopier {
 public:
  /// Takes each rank's device.
  explicit DeviceCopier(std::vector<c10::Device> devices) : devices_(std::move(devices)) {}

  /// Gives `job` a transport over `inner` whose messages arrive on the receiver's device. A copy
  /// shares its original's version. If one fails, the message carries the error.
  void serve(Transport& inner, c10::function_ref<void(Transport&)> job);

  /// Once the ranks have stopped: makes this thread's current streams wait for every copy.
  void finish();

 private:
  class Link;

  // The originals of copies that may be under way. While they are held, nobody is their sole
  // owner, and so nobody overwrites them.
  struct Underway {
    std::shared_ptr<const std::vector<c10::Event>> done;
    std::vector<at::Tensor> originals;
  };

  void depart(Message& message, c10::Device from, c10::Device to);
  void arrive(Message& message, c10::Device from, c10::Device to);
  void copy_all(Message& message, c10::Device from, c10::Device to);
  at::Tensor copy(const at::Tensor& tensor, const Message& message, c10::Device to);
  c10::Stream side_stream(c10::Device device);

  std::vector<c10::Device> devices_;
  std::vector<c10::Stream> side_streams_;
  std::deque<Underway> underway_;
};

}  // namespace headrace::comm
