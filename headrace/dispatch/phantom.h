// Phantoms: ordinary tensors over a storage that has a size and no data. Views and autograd's
// shallow copies work as usual, and any read that the dispatcher does not see throws.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>

#include "headrace/dispatch/tensor_type.h"

namespace headrace::dispatch {

at::Tensor make_phantom(const TensorType& type);

/// Turns every tensor over this storage into a phantom.
void withhold_data(const c10::Storage& storage);

bool is_phantom(const at::Tensor& tensor);

/// A phantom in place of a tensor whose data is spread over other ranks.
at::Tensor make_placeholder(const TensorType& type);

/// Or a sharded tensor over one.
bool is_placeholder(const at::Tensor& tensor);

/// Whether `error` came from reading a phantom's data.
bool is_phantom_read(const std::exception& error);

/// Refers to a tensor without keeping it alive.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor) : impl_(tensor.getIntrusivePtr()) {}

  /// Undefined once the tensor is gone.
  [[nodiscard]] at::Tensor lock() const;

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

}  // namespace headrace::dispatch
