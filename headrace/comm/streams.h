// Streams and events, reached only through c10's device guards so that one build serves any
// accelerator. The CPU has one stream, whose work is done as soon as it is issued.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>
#include <vector>

namespace headrace::comm {

/// This machine's GPUs, or whatever else this build of PyTorch has for an accelerator.
std::vector<c10::Device> accelerators();

/// As tensors report it: the CPU with no index, and an accelerator with one, by default that of
/// this thread's current device.
c10::Device resolved(c10::Device device);

c10::Stream current_stream(c10::Device device);
c10::Stream default_stream(c10::Device device);
c10::Stream new_stream(c10::Device device);

/// Marks the work issued so far to a stream of an accelerator.
c10::Event record_event(c10::Stream stream);

/// Makes later work on `source` wait for the work issued so far to `target`. For the CPU's stream,
/// this thread waits.
void wait_stream(c10::Stream source, c10::Stream target);

/// Keeps the tensor's memory, once it is freed, from being used again before `stream` has done the
/// work issued by then. The tensor may be any view.
void record_stream(const at::Tensor& tensor, c10::Stream stream);

/// A stream for each of some accelerators.
class Streams {
 public:
  Streams() = default;
  /// This thread's current ones. The CPU and repeats are left out.
  explicit Streams(std::span<const c10::Device> devices);

  [[nodiscard]] bool empty() const { return streams_.empty(); }

  /// Makes them this thread's current ones, and `device` its current device. By default that is
  /// their device if they have only one, and else the one that was current when they were taken.
  void adopt(std::optional<c10::Device> device = {}) const;

  /// Runs `work` on these streams, ordered after this thread's current ones and before their later
  /// work. `work` reads `inputs`, and the caller reads what it returns.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                              c10::function_ref<std::vector<at::Tensor>()> work) const;

 private:
  void record(const std::vector<at::Tensor>& tensors) const;
  void take_over_from(const Streams& others) const;

  std::vector<c10::Stream> streams_;
  c10::Device device_ = c10::kCPU;
};

}  // namespace headrace::comm
