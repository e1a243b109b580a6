// A c10d backend and its work, behind a header that is quick to compile. Backends differ in how a
// wait can be cut short and in how they are aborted, which only this file's source knows.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

namespace c10d {
class Backend;
}

namespace headrace::comm {

using Seconds = std::chrono::duration<double>;

/// An operation that has been issued.
class Work {
 public:
  Work() = default;
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  virtual ~Work() = default;

  /// Returns whether it has ended, or throws the backend's error. It gives up after
  /// `kInterruptPeriod` or at the next `nudge`. On an accelerator only the current stream waits.
  virtual bool wait_briefly() = 0;
  /// It may be false until `wait_briefly` has said so.
  [[nodiscard]] virtual bool has_ended() = 0;
  /// From another thread.
  virtual void nudge() = 0;
  /// Likewise, for good.
  virtual void cancel() = 0;
  /// It is known to have ended, so that its memory may go with it.
  virtual void mark_ended() = 0;
};

using WorkPointer = std::shared_ptr<Work>;

enum class Collective : std::uint8_t {
  all_reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast
};

/// Tensors are dense vectors on its device, and none is empty.
class Backend {
 public:
  /// An accelerator's uses its bound device, or else the current one.
  explicit Backend(const c10::intrusive_ptr<c10d::Backend>& backend);

  [[nodiscard]] c10d::Backend& c10d() const { return *backend_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] bool is_gloo() const { return kind_ == Kind::gloo; }
  /// Whether it may ignore tags and run a pair's sends and receives one at a time, as NCCL does.
  [[nodiscard]] bool is_ordered() const { return kind_ == Kind::other; }
  [[nodiscard]] bool has(Collective collective) const;

  [[nodiscard]] WorkPointer send(const at::Tensor& bytes, int peer, int tag) const;
  [[nodiscard]] WorkPointer receive(const at::Tensor& bytes, int peer, int tag) const;
  /// Unless it is ordered. What is sent may be shorter.
  [[nodiscard]] WorkPointer receive_from_any(const at::Tensor& bytes, int tag) const;

  /// The first two are sums.
  [[nodiscard]] WorkPointer all_reduce(const at::Tensor& tensor) const;
  [[nodiscard]] WorkPointer reduce_scatter(const at::Tensor& own, const at::Tensor& all) const;
  [[nodiscard]] WorkPointer all_gather(const at::Tensor& all, const at::Tensor& own) const;
  [[nodiscard]] WorkPointer all_to_all(const at::Tensor& received, const at::Tensor& sent,
                                       std::vector<int64_t> received_sizes,
                                       std::vector<int64_t> sent_sizes) const;
  [[nodiscard]] WorkPointer broadcast(const at::Tensor& tensor, int root) const;

  /// A stream also comes to its end when a transfer is aborted. Throws if one has been.
  void check_streams() const;
  /// Ends all its work, with an error.
  void abort() const;
  /// Releases one of Headrace's own, and leaves the program's alone.
  void shut_down() const;

 private:
  enum class Kind : std::uint8_t { gloo, mpi, memory, other };

  std::shared_ptr<c10d::Backend> backend_;
  Kind kind_ = Kind::other;
  c10::Device device_;
};

using BackendPointer = std::shared_ptr<const Backend>;

/// The names of Headrace's own, whose work takes a timeout and then returns false.
inline constexpr const char* kThreadsBackend = "headrace-threads";
inline constexpr const char* kSharedMemoryBackend = "headrace-shared-memory";
inline constexpr const char* kMpiBackend = "headrace-mpi";

/// Far from the tags that programs choose, so that their own sends and receives go on working.
inline constexpr int kFirstTag = 0x48520000;
inline constexpr int kTags = 0x8000;

/// Uninitialised.
at::Tensor allocate_bytes(int64_t count, c10::Device device = c10::kCPU);

}  // namespace headrace::comm
