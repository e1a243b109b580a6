// Reuses a rank's buffers across micro-batches and steps, most recently freed first, so that they
// are neither mapped anew nor cold. Batches of other lengths take over each other's.
#pragma once

#include <cstdint>
#include <memory>

#include "headrace/dispatch/tensor_type.h"

namespace headrace::compile {

/// Tensors may be freed on any thread, and may outlive their pool.
class BufferPool {
 public:
  BufferPool();
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  /// Uninitialised. Other devices than the CPU have caching allocators of their own.
  at::Tensor allocate(const dispatch::TensorType& type);

  /// Call between steps. Frees the buffers of sizes that the last few have not asked for.
  void age();

  /// In use or waiting to be.
  [[nodiscard]] int64_t bytes() const;

 private:
  struct Block;
  struct Shelves;
  std::shared_ptr<Shelves> shelves_;
};

}  // namespace headrace::compile
