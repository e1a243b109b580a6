#include "headrace/pipeline/eager/parcel.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
namespace {

[[noreturn]] void refuse_write_to(const SkipName& skip) {
  fail("Pipeline: a stage writes in place to \"", skip.name, "\" while that is stashed for a ",
       "later one. Stash a clone(), or use an operator that is not in place.");
}

bool was_written(const comm::Message& message, size_t item) {
  return dispatch::version_of(message.tensors[item]) != Parcel::of(message).items[item].version;
}

// A view of an input that is a copy stands for that part of the original, or for all of one that
// was compacted.
std::optional<dispatch::Extent> original_extent(const at::Tensor& tensor,
                                                std::span<const comm::Message> inputs) {
  std::optional<dispatch::Extent> own = dispatch::Extent::of(tensor);
  for (const comm::Message& message : inputs) {
    for (size_t i = 0; own && i < message.tensors.size(); ++i) {
      const std::optional<dispatch::Extent> input = dispatch::Extent::of(message.tensors[i]);
      std::optional<dispatch::Extent> original = Parcel::of(message).items[i].extent;
      if (!input || !original || !input->shares_storage(*own)) continue;
      if (original->end - original->begin != input->end - input->begin) return original;
      const int64_t shift = original->begin - input->begin;
      return {{.storage = original->storage, .begin = own->begin + shift, .end = own->end + shift}};
    }
  }
  return own;
}

}  // namespace

Parcel::Place Packer::add(const at::Tensor& tensor) {
  if (!tensor.defined()) return std::nullopt;
  const auto [place, is_new] = places_.try_emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
  if (is_new) {
    originals_.push_back(tensor);
    const bool is_buffer = buffer_memory_ != nullptr && dispatch::is_plain(tensor) &&
                           buffer_memory_->contains(dispatch::memory_of(tensor));
    tensors_.push_back(is_buffer ? tensor.detach().clone() : tensor.detach());
    parcel_.items.push_back({.requires_grad = tensor.requires_grad() && c10::GradMode::is_enabled(),
                             .version = dispatch::version_of(tensors_.back()),
                             .rows = rows_ != nullptr ? rows_->note_of(tensor) : RowNote(),
                             .extent = original_extent(tensor, inputs_)});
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

void Packer::pass_on_underway(int stage) {
  for (const comm::Message& message : inputs_) {
    std::ranges::copy_if(Parcel::of(message).underway, std::back_inserter(parcel_.underway),
                         [&](const Parcel::Underway& each) { return each.destination > stage; });
  }
}

void Packer::add_underway(const SkipRoute& route, const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  if (const auto extent = original_extent(tensor, inputs_)) {
    parcel_.underway.push_back(
        {.skip = route.skip, .destination = route.destination, .extent = *extent});
  }
}

comm::Message Packer::finish(uint64_t next_stream) && {
  parcel_.next_stream = next_stream;
  return {.tensors = std::move(tensors_),
          .note = std::make_shared<const Parcel>(std::move(parcel_)),
          .may_compact = true};
}

detail::Value unpack(const comm::Message& message, dispatch::Tape& tape, Stash& stash,
                     RowTracker* rows) {
  const Parcel& parcel = Parcel::of(message);
  detail::Tensors inputs;
  for (const Parcel::Item& item : parcel.items) {
    inputs.push_back(tape.admit(message.tensors[inputs.size()], item.requires_grad));
    if (rows != nullptr) rows->admit(inputs.back(), item.rows);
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
    if (place && was_written(message, *place)) refuse_write_to(skip);
  }
}

void check_writes_are_private(const std::vector<comm::Message>& messages) {
  struct Input {
    const at::Tensor* tensor;
    const dispatch::Extent* extent;
    bool is_written;
  };
  std::vector<Input> inputs;
  for (const comm::Message& message : messages) {
    for (size_t i = 0; i < message.tensors.size(); ++i) {
      const std::optional<dispatch::Extent>& extent = Parcel::of(message).items[i].extent;
      if (extent) inputs.push_back({&message.tensors[i], &*extent, was_written(message, i)});
    }
  }
  for (const comm::Message& message : messages) {
    for (const Parcel::Underway& each : Parcel::of(message).underway) {
      for (const Input& input : inputs) {
        if (input.is_written && input.extent->meets(each.extent)) refuse_write_to(each.skip);
      }
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t j = 0; j < inputs.size() && inputs[i].is_written; ++j) {
      if (i == j || !inputs[i].extent->meets(*inputs[j].extent)) continue;
      fail(
          "Pipeline: a stage writes in place to an input, ",
          dispatch::TensorType::of(*inputs[i].tensor),
          ", that shares memory with another of its inputs. Give it a clone(), or use an operator ",
          "that is not in place.");
    }
  }
}

}  // namespace headrace::pipeline
