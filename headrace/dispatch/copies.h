// Copies of tensors on other devices, which keep what the originals' layout and aliasing promise.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace headrace::dispatch {

/// The bytes of a storage that a tensor reaches. It does not keep them alive.
struct Extent {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t begin = 0;
  int64_t end = 0;

  /// Nothing for a tensor that is not plain.
  static std::optional<Extent> of(const at::Tensor& tensor);

  [[nodiscard]] bool shares_storage(const Extent& other) const { return storage == other.storage; }
  [[nodiscard]] bool meets(const Extent& other) const {
    return shares_storage(other) && begin < other.end && other.begin < end;
  }
};

/// On the current streams, with the same strides, unseen by autograd and by any interception.
at::Tensor copy_to(const at::Tensor& tensor, c10::Device device, bool non_blocking = false);

/// The tensor itself if it is undefined or there already, and else a copy.
at::Tensor bring_to(const at::Tensor& tensor, c10::Device device);

/// As `set_data`, but also to and from the meta device, and for a sharded tensor between devices.
void replace_data(const at::Tensor& tensor, const at::Tensor& data);

/// From now on, a write to either counts as a write to both.
void share_version(const at::Tensor& copy, const at::Tensor& original);

/// Indices of tensors whose bytes meet, directly or through others. Each is in one group.
std::vector<std::vector<size_t>> overlapping_groups(const std::vector<at::Tensor>& tensors);

enum class Twin : std::uint8_t { copy, phantom };

/// For one such group, tensors on `device` that overlap in the same way. Only plain tensors can
/// have phantoms.
std::vector<at::Tensor> twins_on(const std::vector<at::Tensor>& group, c10::Device device,
                                 Twin kind);

}  // namespace headrace::dispatch
