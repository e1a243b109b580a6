// Copies of layers' buffers, so that a failed step or a recomputation can be taken back.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "headrace/pipeline/chain.h"

namespace headrace::pipeline {

class BufferSnapshot {
 public:
  struct Entry {
    const detail::Layer* layer;
    std::string name;
    at::Tensor tensor;
    at::Tensor contents;
  };

  BufferSnapshot() = default;
  /// The layers must outlive it.
  explicit BufferSnapshot(std::span<const detail::Layer> layers);

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Of the buffers that have been written to or replaced since.
  [[nodiscard]] BufferSnapshot changed() const;
  /// Of the same buffers as they are now.
  [[nodiscard]] BufferSnapshot retaken() const;

  /// Autograd does not see its writes.
  void restore() const;

 private:
  [[nodiscard]] detail::Tensors current() const;

  std::vector<Entry> entries_;
};

}  // namespace headrace::pipeline
