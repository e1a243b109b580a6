#include "headrace/pipeline/eager/parcel.h"

#include <c10/core/GradMode.h>

#include <utility>

#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
namespace {

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

bool was_written(const comm::Message& message, size_t item) {
  return version_of(message.tensors[item]) != Parcel::of(message).items[item].version;
}

}  // namespace

Parcel::Place Packer::add(const at::Tensor& tensor) {
  if (!tensor.defined()) return std::nullopt;
  const auto [place, is_new] = places_.try_emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
  if (is_new) {
    originals_.push_back(tensor);
    tensors_.push_back(tensor.detach());
    parcel_.items.push_back({.requires_grad = tensor.requires_grad() && c10::GradMode::is_enabled(),
                             .version = version_of(tensors_.back()),
                             .reduced = scalars_.find(tensor)});
  }
  return place->second;
}

void Packer::add_value(const detail::Value& value) {
  for (const at::Tensor& tensor : value.tensors) parcel_.value.push_back(add(tensor));
  parcel_.structure = value.structure;
}

void Packer::add_skip(const SkipName& skip, const at::Tensor& tensor) {
  parcel_.skips.emplace_back(skip, add(tensor));
}

comm::Message Packer::finish(uint64_t next_stream) && {
  parcel_.next_stream = next_stream;
  return {.tensors = std::move(tensors_),
          .note = std::make_shared<const Parcel>(std::move(parcel_))};
}

detail::Value unpack(const comm::Message& message, dispatch::Tape& tape, Stash& stash,
                     ScalarTracker& scalars) {
  const Parcel& parcel = Parcel::of(message);
  detail::Tensors inputs;
  for (const Parcel::Item& item : parcel.items) {
    inputs.push_back(tape.admit(message.tensors[inputs.size()], item.requires_grad));
    if (item.reduced) scalars.assign(inputs.back(), *item.reduced);
  }
  const auto at = [&](Parcel::Place place) { return place ? inputs[*place] : at::Tensor(); };
  for (const auto& [skip, place] : parcel.skips) stash.put(skip, at(place));
  detail::Value value{.structure = parcel.structure};
  for (const Parcel::Place place : parcel.value) value.tensors.push_back(at(place));
  return value;
}

comm::Message duplicate(const comm::Message& message) {
  comm::Message copy = message;
  for (at::Tensor& tensor : copy.tensors) {
    tensor = dispatch::is_plain(tensor) ? dispatch::snapshot(tensor) : tensor.clone();
  }
  return copy;
}

void check_unwritten(const comm::Message& message) {
  for (const auto& [skip, place] : Parcel::of(message).skips) {
    if (!place || !was_written(message, *place)) continue;
    fail("Pipeline: a stage writes in place to \"", skip.name, "\" while that is stashed for a ",
         "later one. Stash a clone(), or use an operator that is not in place.");
  }
}

void check_writes_are_private(const std::vector<comm::Message>& messages) {
  std::vector<std::pair<at::Tensor, bool>> inputs;
  for (const comm::Message& message : messages) {
    for (size_t i = 0; i < message.tensors.size(); ++i) {
      inputs.emplace_back(message.tensors[i], was_written(message, i));
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t j = 0; j < inputs.size() && inputs[i].second; ++j) {
      if (i == j || !dispatch::overlap(inputs[i].first, inputs[j].first)) continue;
      fail(
          "Pipeline: a stage writes in place to an input, ",
          dispatch::TensorType::of(inputs[i].first),
          ", that shares memory with another of its inputs. Give it a clone(), or use an operator ",
          "that is not in place.");
    }
  }
}

}  // namespace headrace::pipeline
