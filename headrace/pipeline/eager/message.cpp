#include "headrace/pipeline/eager/message.h"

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
  return dispatch::version_of(message.tensors[item]) != Metadata::of(message).items[item].version;
}

// A view of an input that is a copy stands for that part of the original, or for all of one that
// was compacted.
std::optional<dispatch::Extent> original_extent(const at::Tensor& tensor,
                                                std::span<const comm::Message> inputs) {
  std::optional<dispatch::Extent> own = dispatch::Extent::of(tensor);
  for (const comm::Message& message : inputs) {
    for (size_t i = 0; own && i < message.tensors.size(); ++i) {
      const std::optional<dispatch::Extent> input = dispatch::Extent::of(message.tensors[i]);
      std::optional<dispatch::Extent> original = Metadata::of(message).items[i].extent;
      if (!input || !original || !input->shares_storage(*own)) continue;
      if (original->end - original->begin != input->end - input->begin) return original;
      const int64_t shift = original->begin - input->begin;
      return {{.storage = original->storage, .begin = own->begin + shift, .end = own->end + shift}};
    }
  }
  return own;
}

}  // namespace

Metadata::Place Packer::add(const at::Tensor& tensor) {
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
    std::ranges::copy_if(Metadata::of(message).underway, std::back_inserter(parcel_.underway),
                         [&](const Metadata::Underway& each) { return each.destination > stage; });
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
          .note = std::make_shared<const Metadata>(std::move(parcel_)),
          .may_compact = true};
}

detail::Value unpack(const comm::Message& message, dispatch::Tape& tape, Stash& stash,
                     RowTracker* rows) {
  const Metadata& metadata = Metadata::of(message);
  detail::Tensors inputs;
  for (const Metadata::Item& item : metadata.items) {
    inputs.push_back(tape.admit(message.tensors[inputs.size()], item.requires_grad));
    if (rows != nullptr) rows->admit(inputs.back(), item.rows);
  }
  const auto at = [&](Metadata::Place place) { return place ? inputs[*place] : at::Tensor(); };
  for (const auto& [skip, place] : metadata.skips) stash.put(skip, at(place));
  detail::Value value{.structure = metadata.structure};
  for (const Metadata::Place place : metadata.value) value.tensors.push_back(at(place));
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
  for (const auto& [skip, place] : Metadata::of(message).skips) {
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
      const std::optional<dispatch::Extent>& extent = Metadata::of(message).items[i].extent;
      if (extent) inputs.push_back({&message.tensors[i], &*extent, was_written(message, i)});
    }
  }
  for (const comm::Message& message : messages) {
    for (const Metadata::Underway& each : Metadata::of(message).underway) {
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

HeaderCodec::HeaderCodec(const detail::Chain& chain, int rank) : chain_(chain), rank_(rank) {
  for (const detail::Layer& layer : chain.layers) {
    for (const detail::Skips& skips : layer.skips)
      std::ranges::copy(skips.stash, std::back_inserter(skips_));
  }
}

size_t HeaderCodec::number_of(const SkipName& skip) const {
  return std::ranges::find(skips_, skip) - skips_.begin();
}

Header::Extent HeaderCodec::write(const dispatch::Extent& extent) {
  const Header::Storage number =
      numbers_.try_emplace(extent.storage, rank_, numbers_.size()).first->second;
  storages_.emplace(number, extent.storage);
  return {.storage = number, .begin = extent.begin, .end = extent.end};
}

// Extents are only compared, so an empty storage can stand for another process's.
dispatch::Extent HeaderCodec::read(const Header::Extent& extent) {
  if (!storages_.contains(extent.storage)) {
    const WeakStorage run_on_this_thread =
        c10::Storage::create_legacy(c10::kCPU).getWeakStorageImpl();
    storages_.emplace(extent.storage, run_on_this_thread);
    numbers_.emplace(run_on_this_thread, extent.storage);
  }
  return {.storage = storages_.at(extent.storage), .begin = extent.begin, .end = extent.end};
}

Header HeaderCodec::header_of(const Metadata& metadata) {
  Header header{.value = metadata.value,
                .next_stream = metadata.next_stream,
                .is_postponed = metadata.is_postponed};
  for (const Metadata::Item& item : metadata.items) {
    header.items.push_back({.requires_grad = item.requires_grad, .rows = item.rows});
    if (item.extent) header.items.back().extent = write(*item.extent);
  }
  if (metadata.structure) header.structure = chain_.write_structure(metadata.structure);
  for (const auto& [skip, place] : metadata.skips)
    header.skips.emplace_back(number_of(skip), place);
  for (const auto& [skip, destination, extent] : metadata.underway) {
    header.underway.push_back(
        {.skip = number_of(skip), .destination = destination, .extent = write(extent)});
  }
  return header;
}

comm::Message HeaderCodec::open(const Header& header, detail::Tensors tensors) {
  Metadata metadata{.value = header.value,
                    .next_stream = header.next_stream,
                    .is_postponed = header.is_postponed};
  for (const Header::Item& item : header.items) {
    metadata.items.push_back({.requires_grad = item.requires_grad,
                              .version = dispatch::version_of(tensors.at(metadata.items.size())),
                              .rows = item.rows});
    if (item.extent) metadata.items.back().extent = read(*item.extent);
  }
  if (header.structure) metadata.structure = chain_.read_structure(*header.structure);
  for (const auto& [skip, place] : header.skips)
    metadata.skips.emplace_back(skips_.at(skip), place);
  for (const auto& [skip, destination, extent] : header.underway) {
    metadata.underway.push_back(
        {.skip = skips_.at(skip), .destination = destination, .extent = read(extent)});
  }
  return {.tensors = std::move(tensors),
          .note = std::make_shared<const Metadata>(std::move(metadata))};
}

}  // namespace headrace::pipeline
