// The graph's values as `linalg/` sees them.
#pragma once

#include "headrace/compile/step.h"
#include "headrace/linalg/routines.h"

namespace headrace::compile {

/// Whether there are routines, and they can read elements of this type.
inline bool has_routines(const graph::TensorType& type) {
  return type.device.is_cpu() && type.dtype == c10::kFloat && !type.negative && type.numel() > 0 &&
         linalg::routines() != nullptr;
}

inline const float* first_element(Machine& machine, const graph::Ref& ref) {
  return static_cast<const float*>(machine.get(ref.value).const_data_ptr()) + ref.type.offset;
}

inline float* first_element(const at::Tensor& tensor) {
  return static_cast<float*>(tensor.mutable_data_ptr());
}

/// The last two dimensions of `type`. A stride that is never taken counts as 1.
template <class Element>
linalg::Strided<Element> matrix_at(Element* data, const graph::TensorType& type) {
  const auto stride = [&](int64_t d) { return type.sizes[d] == 1 ? 1 : type.strides[d]; };
  return {data, stride(type.dim() - 2), stride(type.dim() - 1)};
}

}  // namespace headrace::compile
