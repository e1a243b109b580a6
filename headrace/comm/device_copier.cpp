#include "headrace/comm/device_copier.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::comm {
namespace {

using Events = std::vector<c10::Event>;

bool travels(const at::Tensor& tensor, c10::Device from, c10::Device to) {
  return tensor.defined() && tensor.device() != to && !tensor.is_meta() &&
         (from.is_cpu() || !tensor.is_cpu());
}

// One on the current stream of each accelerator among `devices`.
std::shared_ptr<const Events> events_on(const std::vector<c10::Device>& devices) {
  auto events = std::make_shared<Events>();
  for (const c10::Device device : devices) {
    if (!device.is_cpu()) events->push_back(record_event(current_stream(device)));
  }
  return events;
}

void wait_for(const Events& events, c10::Stream stream) {
  for (const c10::Event& event : events) {
    if (event.device_type() == stream.device_type()) event.block(stream);
  }
}

bool has_gaps(const at::Tensor& tensor) {
  return dispatch::TensorType::of(tensor).extent_bytes() > tensor.numel() * tensor.element_size();
}

}  // namespace

class DeviceCopier::Link final : public Transport {
 public:
  Link(DeviceCopier& copier, Transport& inner) : copier_(copier), inner_(inner) {}

  [[nodiscard]] int rank() const override { return inner_.rank(); }
  [[nodiscard]] int ranks() const override { return inner_.ranks(); }

  void send(int peer, Tag tag, Message message) override {
    inner_.send(peer, tag, after(&DeviceCopier::depart, std::move(message), rank(), peer));
  }

  Message receive(int peer, Tag tag) override {
    return after(&DeviceCopier::arrive, inner_.receive(peer, tag), peer, rank());
  }

 private:
  Message after(decltype(&DeviceCopier::depart) leg, Message message, int from, int to) {
    try {
      (copier_.*leg)(message, copier_.devices_[from], copier_.devices_[to]);
      return message;
    } catch (...) {
      return {.error = std::current_exception()};
    }
  }

  DeviceCopier& copier_;
  Transport& inner_;
};

void DeviceCopier::serve(Transport& inner, c10::function_ref<void(Transport&)> job) {
  Link link(*this, inner);
  job(link);
}

void DeviceCopier::finish() {
  for (const c10::Stream side : side_streams_) wait_stream(current_stream(side.device()), side);
  underway_.clear();
}

// A copy to the CPU stops the thread that makes it, so that is left to the receiver.
void DeviceCopier::depart(Message& message, c10::Device from, c10::Device to) {
  while (!underway_.empty() && underway_.front().done->front().query()) underway_.pop_front();
  std::vector<c10::Device> sources;
  std::vector<at::Tensor> originals;
  for (const at::Tensor& tensor : message.tensors) {
    if (!travels(tensor, from, to)) continue;
    if (std::ranges::count(sources, tensor.device()) == 0) sources.push_back(tensor.device());
    if (!tensor.is_cpu()) originals.push_back(tensor);
  }
  if (sources.empty()) return;
  message.ready = events_on(sources);
  if (to.is_cpu()) return;
  copy_all(message, from, to);
  const auto copied = std::make_shared<Events>();
  copied->push_back(record_event(side_stream(to)));
  message.ready = copied;
  underway_.push_back({.done = copied, .originals = std::move(originals)});
}

void DeviceCopier::arrive(Message& message, c10::Device from, c10::Device to) {
  if (!message.ready) return;
  if (to.is_cpu()) {
    copy_all(message, from, to);
  } else {
    const c10::Stream stream = current_stream(to);
    wait_for(*message.ready, stream);
    for (const at::Tensor& tensor : message.tensors) {
      if (tensor.defined()) record_stream(tensor, stream);
    }
  }
  message.ready.reset();
}

void DeviceCopier::copy_all(Message& message, c10::Device from, c10::Device to) {
  for (at::Tensor& tensor : message.tensors) {
    if (!travels(tensor, from, to)) continue;
    // The memory of other kinds of tensor cannot be recorded, so they keep to the current streams.
    at::Tensor arrived =
        dispatch::is_plain(tensor) ? copy(tensor, message, to) : dispatch::copy_to(tensor, to);
    dispatch::share_version(arrived, tensor);
    tensor = std::move(arrived);
  }
}

at::Tensor DeviceCopier::copy(const at::Tensor& tensor, const Message& message, c10::Device to) {
  const c10::Stream reading = side_stream(tensor.device());
  const c10::Stream writing = side_stream(to);
  wait_for(*message.ready, reading);
  wait_for(*message.ready, writing);
  record_stream(tensor, reading);
  const c10::StreamGuard on_source(reading);
  const c10::StreamGuard on_destination(writing);
  return dispatch::copy_to(message.may_compact && has_gaps(tensor) ? tensor.clone() : tensor, to,
                           /*non_blocking=*/tensor.device().type() == to.type());
}

c10::Stream DeviceCopier::side_stream(c10::Device device) {
  if (device.is_cpu()) return current_stream(device);
  const auto found = std::ranges::find(side_streams_, device, &c10::Stream::device);
  return found != side_streams_.end() ? *found : side_streams_.emplace_back(new_stream(device));
}

}  // namespace headrace::comm
