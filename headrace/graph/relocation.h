// Shows a model on one device for a while, wherever its state lives.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "headrace/dispatch/copies.h"
#include "headrace/graph/graph.h"
#include "headrace/graph/subject.h"

namespace headrace::graph {

/// The entries of the state that can change their device, in groups that share memory.
std::vector<std::vector<size_t>> movable_groups(const std::vector<NamedTensor>& state);

Tensors tensors_at(const std::vector<NamedTensor>& state, const std::vector<size_t>& indices);

/// While it lives, a tensor has another's data, under its own identity.
class Swap {
 public:
  Swap(at::Tensor tensor, const at::Tensor& twin);
  Swap(const Swap&) = delete;
  Swap& operator=(const Swap&) = delete;
  ~Swap();

  [[nodiscard]] const at::Tensor& original() const { return original_; }

 private:
  at::Tensor tensor_;
  at::Tensor original_;
};

/// While it lives, each tensor of the state is on `device`, under its own identity. One on the meta
/// device can be there only as a phantom, which a placeholder becomes too.
class Relocation {
 public:
  /// Without a device, each stays on its own.
  Relocation(const std::vector<NamedTensor>& state, std::optional<c10::Device> device,
             dispatch::Twin kind);

  /// By entry of the state, the data that it has set aside. Undefined for one that it left alone.
  [[nodiscard]] const Tensors& originals() const { return originals_; }

 private:
  std::deque<Swap> swaps_;
  Tensors originals_;
};

}  // namespace headrace::graph
