#include "headrace/dispatch/copies.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <map>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::dispatch {
namespace {

// The bytes that a group reaches, from a place at which each of its dtypes may begin.
TensorType bytes_under(const std::vector<at::Tensor>& group) {
  int64_t begin = INT64_MAX;
  int64_t end = 0;
  int64_t widest = 1;
  for (const at::Tensor& tensor : group) {
    const Extent extent = Extent::of(tensor).value();
    begin = std::min(begin, extent.begin);
    end = std::max(end, extent.end);
    widest = std::max(widest, tensor.element_size());
  }
  begin -= begin % widest;
  return TensorType::contiguous({end - begin}, c10::kByte, group[0].device()).at_offset(begin);
}

}  // namespace

std::optional<Extent> Extent::of(const at::Tensor& tensor) {
  if (!is_plain(tensor)) return std::nullopt;
  const int64_t begin = tensor.storage_offset() * tensor.element_size();
  return Extent{.storage = tensor.storage().getWeakStorageImpl(),
                .begin = begin,
                .end = begin + TensorType::of(tensor).extent_bytes()};
}

at::Tensor copy_to(const at::Tensor& tensor, c10::Device device, bool non_blocking) {
  if (!is_plain(tensor) || tensor._is_zerotensor()) {
    const Unobserved unobserved;
    const c10::NoGradGuard no_grad;
    return tensor.to(tensor.options().device(device), non_blocking, /*copy=*/true);
  }
  const Bypass bypass;
  TensorType type = TensorType::of(tensor).at_offset(0);
  type.device = device;
  at::Tensor copy = allocate(type);
  bytes_of(copy).copy_(bytes_of(tensor), non_blocking);
  return copy;
}

at::Tensor bring_to(const at::Tensor& tensor, c10::Device device) {
  return !tensor.defined() || tensor.device() == device ? tensor : copy_to(tensor, device);
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  const bool is_alike =
      tensor.device() == data.device() &&
      tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(data.key_set());
  const bool is_ordinary = is_alike || (is_plain(tensor) && is_plain(data));
  if (!tensor.is_meta() && !data.is_meta() && is_ordinary) {
    tensor.set_data(data);
    return;
  }
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
  forget_accumulator(tensor);
}

void share_version(const at::Tensor& copy, const at::Tensor& original) {
  if (copy.is_inference() || original.is_inference()) return;
  copy.unsafeGetTensorImpl()->set_version_counter(
      original.unsafeGetTensorImpl()->version_counter());
}

std::vector<std::vector<size_t>> overlapping_groups(const std::vector<at::Tensor>& tensors) {
  std::vector<std::vector<size_t>> groups;
  std::multimap<std::pair<const void*, int64_t>, std::pair<size_t, Extent>> ordered;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<Extent> extent = Extent::of(tensors[i]);
    if (extent && extent->begin < extent->end) {
      ordered.insert({{tensors[i].storage().unsafeGetStorageImpl(), extent->begin}, {i, *extent}});
    } else {
      groups.push_back({i});
    }
  }
  std::optional<Extent> reach;
  for (const auto& [start, entry] : ordered) {
    const auto& [index, extent] = entry;
    if (!reach || !reach->meets(extent)) {
      groups.emplace_back();
      reach = extent;
    }
    groups.back().push_back(index);
    reach->end = std::max(reach->end, extent.end);
  }
  for (std::vector<size_t>& group : groups) std::ranges::sort(group);
  return groups;
}

std::vector<at::Tensor> twins_on(const std::vector<at::Tensor>& group, c10::Device device,
                                 Twin kind) {
  const c10::InferenceMode same_kind(group[0].is_inference());
  if (!is_plain(group[0])) return {copy_to(group[0], device)};
  const TensorType bytes = bytes_under(group);
  const at::Tensor memory =
      kind == Twin::copy ? copy_to(tensor_over(group[0].storage(), bytes), device)
                         : make_phantom(TensorType::contiguous(bytes.sizes, c10::kByte, device));
  std::vector<at::Tensor> twins;
  for (const at::Tensor& tensor : group) {
    TensorType type = TensorType::of(tensor);
    type.offset -= bytes.offset / type.item_bytes();
    type.device = device;
    twins.push_back(tensor_over(memory.storage(), type));
  }
  return twins;
}

}  // namespace headrace::dispatch
