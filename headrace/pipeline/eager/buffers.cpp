#include "headrace/pipeline/eager/buffers.h"

#include <algorithm>

#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
namespace {

bool has_same_type(const BufferSnapshot::Entry& entry) {
  return dispatch::TensorType::of(entry.contents).describes(entry.tensor);
}

// By bytes, so that NaN equals itself.
bool has_same_contents(const BufferSnapshot::Entry& entry) {
  const dispatch::Bypass bypass;
  return has_same_type(entry) &&
         dispatch::bytes_of(entry.tensor).equal(dispatch::bytes_of(entry.contents));
}

}  // namespace

BufferSnapshot::BufferSnapshot(std::span<const detail::Layer> layers) {
  for (const detail::Layer& layer : layers) {
    if (!layer.buffers) continue;
    for (auto& [name, tensor] : layer.buffers()) {
      if (!tensor.defined() || !dispatch::is_plain(tensor)) continue;
      entries_.push_back({.layer = &layer,
                          .name = std::move(name),
                          .tensor = tensor,
                          .contents = dispatch::snapshot(tensor)});
    }
  }
}

// What each entry's name stands for now.
detail::Tensors BufferSnapshot::current() const {
  detail::Tensors tensors;
  const detail::Layer* layer = nullptr;
  detail::NamedTensors buffers;
  for (const Entry& entry : entries_) {
    if (std::exchange(layer, entry.layer) != entry.layer) buffers = layer->buffers();
    const auto found =
        std::ranges::find(buffers, entry.name, &detail::NamedTensors::value_type::first);
    tensors.push_back(found != buffers.end() ? found->second : entry.tensor);
  }
  return tensors;
}

BufferSnapshot BufferSnapshot::changed() const {
  BufferSnapshot changes;
  const detail::Tensors now = current();
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (now[i].is_same(entries_[i].tensor) && has_same_contents(entries_[i])) continue;
    changes.entries_.push_back(entries_[i]);
  }
  return changes;
}

BufferSnapshot BufferSnapshot::retaken() const {
  BufferSnapshot later = *this;
  const detail::Tensors now = current();
  for (size_t i = 0; i < entries_.size(); ++i) {
    later.entries_[i].tensor = now[i];
    later.entries_[i].contents = dispatch::snapshot(now[i]);
  }
  return later;
}

void BufferSnapshot::restore() const {
  for (const Entry& entry : changed().entries_) {
    if (entry.layer->rebind_buffer) entry.layer->rebind_buffer(entry.name, entry.tensor);
    const dispatch::Bypass bypass;
    if (has_same_type(entry)) {
      dispatch::bytes_of(entry.tensor).copy_(dispatch::bytes_of(entry.contents));
    } else {
      entry.tensor.set_data(dispatch::snapshot(entry.contents));
    }
  }
}

}  // namespace headrace::pipeline
