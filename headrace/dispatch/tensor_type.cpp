#include "headrace/dispatch/tensor_type.h"

#include <ATen/ops/empty.h>
#include <c10/core/Contiguity.h>
#include <c10/core/impl/COW.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <ostream>
#include <utility>

#include "headrace/base/text.h"
#include "headrace/dispatch/interceptor.h"

namespace headrace::dispatch {
namespace {

std::string dtype_name(c10::ScalarType dtype) {
  const auto bits = 8 * c10::elementSize(dtype);
  if (dtype == c10::kBFloat16) return "bf16";
  if (dtype == c10::kBool) return "bool";
  if (c10::isFloatingType(dtype) && bits > 8) return concat('f', bits);
  if (c10::isIntegralType(dtype, false)) return concat(c10::isSignedType(dtype) ? 'i' : 'u', bits);
  return c10::toString(dtype);
}

TensorType byte_type(int64_t count, c10::Device device) {
  return TensorType::contiguous({count}, c10::kByte, device);
}

}  // namespace

TensorType TensorType::of(const at::Tensor& tensor) {
  return {.sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides()),
          .offset = tensor.storage_offset(),
          .dtype = tensor.scalar_type(),
          .device = tensor.device(),
          .conjugate = tensor.is_conj(),
          .negative = tensor.is_neg()};
}

TensorType TensorType::contiguous(c10::IntArrayRef sizes, c10::ScalarType dtype,
                                  c10::Device device) {
  return {.sizes = c10::DimVector(sizes),
          .strides = c10::contiguous_strides(sizes),
          .dtype = dtype,
          .device = device};
}

TensorType TensorType::at_offset(int64_t new_offset) const {
  TensorType moved = *this;
  moved.offset = new_offset;
  return moved;
}

int64_t TensorType::numel() const { return c10::multiply_integers(sizes); }

int64_t TensorType::item_bytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }

int64_t TensorType::extent_bytes() const {
  if (numel() == 0) return 0;
  int64_t last = 0;
  for (int64_t d = 0; d < dim(); ++d) last += (sizes[d] - 1) * strides[d];
  return (last + 1) * item_bytes();
}

bool TensorType::is_contiguous() const {
  return c10::_compute_contiguous<int64_t>(sizes, strides, numel());
}

bool TensorType::is_dense() const {
  if (numel() == 0) return true;
  c10::SmallVector<std::pair<int64_t, int64_t>, 16> sizes_by_stride;
  for (int64_t d = 0; d < dim(); ++d) {
    if (sizes[d] > 1) sizes_by_stride.emplace_back(strides[d], sizes[d]);
  }
  std::ranges::sort(sizes_by_stride);
  int64_t inner = 1;
  for (const auto& [stride, size] : sizes_by_stride) {
    if (stride != inner) return false;
    inner *= size;
  }
  return true;
}

bool TensorType::covers(const TensorType& whole) const {
  return offset == 0 && is_dense() && extent_bytes() == whole.extent_bytes();
}

bool TensorType::describes(const at::Tensor& tensor) const {
  if (tensor.sizes() != c10::IntArrayRef(sizes) || tensor.scalar_type() != dtype ||
      tensor.is_conj() != conjugate || tensor.is_neg() != negative) {
    return false;
  }
  const c10::IntArrayRef actual = tensor.strides();
  for (int64_t d = 0; d < dim(); ++d) {
    if (sizes[d] > 1 && actual[d] != strides[d]) return false;
  }
  return true;
}

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  out << dtype_name(type.dtype) << '[' << join(type.sizes);
  if (!type.is_contiguous()) out << " : " << join(type.strides);
  if (type.offset != 0) out << " + " << type.offset;
  out << ']' << (type.conjugate ? ".conj" : "") << (type.negative ? ".neg" : "");
  return type.device.is_cpu() ? out : out << '@' << type.device;
}

at::Tensor tensor_over(c10::Storage storage, const TensorType& type) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type.dtype, c10::kStrided, type.device));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), keys, c10::scalarTypeToTypeMeta(type.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(type.sizes), type.strides,
                                                      type.offset);
  if (type.conjugate) tensor._set_conj(true);
  if (type.negative) tensor._set_neg(true);
  return tensor;
}

at::Tensor view_of(const at::Tensor& base, const TensorType& type) {
  at::Tensor view = tensor_over(base.storage(), type);
  if (const int64_t start = base.storage_offset() * base.element_size(); start != 0) {
    view.unsafeGetTensorImpl()->set_storage_offset(type.offset + (start / type.item_bytes()));
  }
  return view;
}

at::Tensor allocate(const TensorType& type) {
  const int64_t bytes = (type.offset * type.item_bytes()) + type.extent_bytes();
  return tensor_over(at::empty({bytes}, at::device(type.device).dtype(c10::kByte)).storage(), type);
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  return view_of(tensor, byte_type(TensorType::of(tensor).extent_bytes(), tensor.device()));
}

at::Tensor snapshot(const at::Tensor& tensor) {
  const Bypass bypass;
  at::Tensor copy = allocate(TensorType::of(tensor).at_offset(0));
  bytes_of(copy).copy_(bytes_of(tensor));
  return copy;
}

void rebind(const at::Tensor& tensor, c10::Storage storage, const TensorType& type) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const bool allowed = impl.allow_tensor_metadata_change();
  impl.set_allow_tensor_metadata_change(true);
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_sizes_and_strides(c10::IntArrayRef(type.sizes), type.strides, type.offset);
  impl.set_allow_tensor_metadata_change(allowed);
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python);
}

bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

bool overlap(const at::Tensor& left, const at::Tensor& right) {
  if (!is_plain(left) || !is_plain(right) || !left.is_alias_of(right)) return false;
  const auto begin = [](const at::Tensor& each) {
    return each.storage_offset() * each.element_size();
  };
  const auto end = [&](const at::Tensor& each) {
    return begin(each) + TensorType::of(each).extent_bytes();
  };
  return begin(left) < end(right) && begin(right) < end(left);
}

bool may_repeat_elements(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return false;
    if (sizes[dim] > 1) dims.emplace_back(strides[dim], sizes[dim]);
  }
  std::ranges::sort(dims);
  int64_t last = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= last) return true;
    last += stride * (size - 1);
  }
  return false;
}

// Storages that copy on a write share their memory, and no count shows it.
bool is_sole_owner(const at::Tensor& tensor) {
  if (tensor.use_count() != 1 || tensor.storage().use_count() != 1) return false;
  return !c10::impl::cow::is_cow_data_ptr(
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks());
}

}  // namespace headrace::dispatch
