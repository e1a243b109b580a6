#include "headrace/comm/streams.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

namespace headrace::comm {
namespace {

c10::impl::VirtualGuardImpl backend_of(c10::Device device) {
  at::globalContext().lazyInitDevice(device.type());
  return {device.type()};
}

c10::Stream host_stream() { return c10::Stream(c10::Stream::DEFAULT, c10::kCPU); }

bool has_streams(c10::Device device) { return !device.is_cpu() && !device.is_meta(); }

}  // namespace

std::vector<c10::Device> accelerators() {
  const std::optional<c10::DeviceType> type = at::getAccelerator();
  std::vector<c10::Device> devices;
  if (!type || !c10::impl::hasDeviceGuardImpl(*type)) return devices;
  // Where there are none, fake tensors leave behind a guard that claims to have eight.
  if ((type == c10::kCUDA && !at::hasCUDA()) || (type == c10::kXPU && !at::hasXPU()))
    return devices;
  const c10::DeviceIndex count = c10::impl::VirtualGuardImpl(*type).deviceCount();
  for (c10::DeviceIndex index = 0; index < count; ++index) devices.emplace_back(*type, index);
  return devices;
}

c10::Device resolved(c10::Device device) {
  if (!has_streams(device)) return device.type();
  return device.has_index() ? device : backend_of(device).getDevice();
}

c10::Stream current_stream(c10::Device device) {
  return has_streams(device) ? backend_of(device).getStream(resolved(device)) : host_stream();
}

c10::Stream default_stream(c10::Device device) {
  return has_streams(device) ? backend_of(device).getDefaultStream(resolved(device))
                             : host_stream();
}

c10::Stream new_stream(c10::Device device) {
  return has_streams(device) ? backend_of(device).getNewStream(resolved(device)) : host_stream();
}

c10::Event record_event(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

void wait_stream(c10::Stream source, c10::Stream target) {
  if (source == target || !has_streams(target.device())) return;
  if (source.device_type() == target.device_type()) {
    record_event(target).block(source);
  } else {
    target.synchronize();
  }
}

void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (!has_streams(tensor.device()) || tensor.device().type() != stream.device_type()) return;
  if (tensor.is_sparse()) {
    record_stream(tensor._indices(), stream);
    record_stream(tensor._values(), stream);
  } else if (tensor.unsafeGetTensorImpl()->is_sparse_compressed()) {
    const auto& parts = dynamic_cast<at::SparseCsrTensorImpl&>(*tensor.unsafeGetTensorImpl());
    record_stream(parts.compressed_indices(), stream);
    record_stream(parts.plain_indices(), stream);
    record_stream(parts.values(), stream);
  } else if (tensor.has_storage()) {
    // The storage's own pointer, since an allocator does not know that of a view at an offset.
    backend_of(tensor.device()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }
}

Streams::Streams(std::span<const c10::Device> devices) {
  for (const c10::Device device : devices) {
    if (!has_streams(device) || std::ranges::count(streams_, device, &c10::Stream::device) > 0) {
      continue;
    }
    streams_.push_back(current_stream(device));
  }
  if (empty()) return;
  device_ = streams_.size() == 1 ? streams_[0].device() : resolved(streams_[0].device_type());
}

void Streams::adopt(std::optional<c10::Device> device) const {
  for (const c10::Stream stream : streams_) backend_of(stream.device()).exchangeStream(stream);
  const c10::Device current = device && has_streams(*device) ? *device : device_;
  if (has_streams(current)) backend_of(current).setDevice(current);
}

void Streams::record(const std::vector<at::Tensor>& tensors) const {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    const auto own = std::ranges::find(streams_, tensor.device(), &c10::Stream::device);
    if (own != streams_.end()) record_stream(tensor, *own);
  }
}

// Both are for the same devices.
void Streams::take_over_from(const Streams& others) const {
  for (const c10::Stream stream : streams_) backend_of(stream.device()).exchangeStream(stream);
  for (size_t i = 0; i < streams_.size(); ++i) wait_stream(streams_[i], others.streams_[i]);
}

std::vector<at::Tensor> Streams::run(const std::vector<at::Tensor>& inputs,
                                     c10::function_ref<std::vector<at::Tensor>()> work) const {
  Streams outer = *this;
  for (c10::Stream& stream : outer.streams_) stream = current_stream(stream.device());
  std::vector<at::Tensor> outputs;
  try {
    take_over_from(outer);
    record(inputs);
    outputs = work();
  } catch (...) {
    outer.take_over_from(*this);
    throw;
  }
  outer.take_over_from(*this);
  outer.record(outputs);
  return outputs;
}

}  // namespace headrace::comm
