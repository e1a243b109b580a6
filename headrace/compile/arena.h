// One block of memory for all that a rank or a compiled function computes, at whatever lengths.
#pragma once

#include <cstdint>
#include <memory>

#include "headrace/dispatch/tensor_type.h"

namespace headrace::compile {

/// Tensors may be freed on any thread, and may outlive their arena. It never gives out memory that
/// one of them still has, so a tensor that lives longer than was planned costs only room.
class Arena {
 public:
  static constexpr int64_t kAnywhere = -1;

  /// What a tensor of so many bytes takes.
  static int64_t room_for(int64_t bytes);

  Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Call before each step. Its first `planned` bytes are then kept for tensors that have an
  /// offset. Memory that the last few steps have left far from used goes back to the system.
  void begin_step(int64_t planned = 0, int64_t unplanned = 0);

  /// Uninitialised. Other devices than the CPU have caching allocators of their own, which know
  /// what their streams still read.
  at::Tensor allocate(const dispatch::TensorType& type, int64_t offset = kAnywhere);

  /// The same, as memory of the CPU's, anywhere within so many bytes from `offset` if it fits.
  c10::DataPtr allocate_bytes(int64_t bytes, int64_t offset = kAnywhere, int64_t within = 0);

  /// How far it has been used since memory last went back.
  [[nodiscard]] int64_t bytes() const;

 private:
  class Block;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace headrace::compile
