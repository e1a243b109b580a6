// Everything about a tensor but its data, and tensors made to match.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <iosfwd>

namespace headrace::dispatch {

struct TensorType {
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;
  c10::ScalarType dtype = c10::kFloat;
  c10::Device device = c10::kCPU;
  bool conjugate = false;
  bool negative = false;
  bool is_number = false;  // a Python number, which ATen wraps in a tensor

  static TensorType of(const at::Tensor& tensor);
  static TensorType contiguous(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

  [[nodiscard]] TensorType at_offset(int64_t new_offset) const;
  [[nodiscard]] int64_t dim() const { return static_cast<int64_t>(sizes.size()); }
  [[nodiscard]] int64_t numel() const;
  [[nodiscard]] int64_t item_bytes() const;
  /// From the first element to the end of the last.
  [[nodiscard]] int64_t extent_bytes() const;
  [[nodiscard]] bool is_contiguous() const;
  /// Contiguous in some order of its dimensions.
  [[nodiscard]] bool is_dense() const;
  /// Whether this, as a view of a buffer of type `whole`, reaches every byte of it once.
  [[nodiscard]] bool covers(const TensorType& whole) const;
  /// Whether `tensor` orders its elements in this way, at whatever offset.
  [[nodiscard]] bool describes(const at::Tensor& tensor) const;

  bool operator==(const TensorType&) const = default;
};

/// `f32[8, 4]`, or `f32[4, 8 : 1, 4 + 32]` with strides and an offset.
std::ostream& operator<<(std::ostream& out, const TensorType& type);

at::Tensor tensor_over(c10::Storage storage, const TensorType& type);

/// A view whose offset counts from the first element of `base`.
at::Tensor view_of(const at::Tensor& base, const TensorType& type);

/// Uninitialised.
at::Tensor allocate(const TensorType& type);

/// The bytes from the first element of `tensor` to the end of its last.
at::Tensor bytes_of(const at::Tensor& tensor);

/// A copy with the same strides, unseen by autograd and by any interception.
at::Tensor snapshot(const at::Tensor& tensor);

/// Makes `tensor`, under the same identity, a view of other memory.
void rebind(const at::Tensor& tensor, c10::Storage storage, const TensorType& type);

/// Strided, with memory of its own kind: not sparse, nested, quantized or a Python subclass that
/// handles operators itself.
bool is_plain(const at::Tensor& tensor);

/// A Python number that PyTorch passes as a tensor.
bool is_wrapped_number(const at::Tensor& tensor);

/// Tells the tensor's storage from all others that are alive.
inline const void* memory_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

/// Whether two plain tensors' ranges of bytes meet. False for other tensors.
bool overlap(const at::Tensor& left, const at::Tensor& right);

/// False only if each index has a place in memory of its own.
bool may_repeat_elements(c10::IntArrayRef sizes, c10::IntArrayRef strides);

/// Whether nothing else can reach the tensor's memory.
bool is_sole_owner(const at::Tensor& tensor);

}  // namespace headrace::dispatch
