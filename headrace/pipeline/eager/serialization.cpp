#include "headrace/pipeline/eager/serialization.h"

#include <algorithm>
#include "headrace/dispatch/autograd.h"

namespace headrace::pipeline {

ParcelSerializer::ParcelSerializer(const detail::Chain& chain, int rank)
    : chain_(chain), rank_(rank) {
  for (const detail::Layer& layer : chain.layers) {
    for (const detail::Skips& skips : layer.skips)
      std::ranges::copy(skips.stash, std::back_inserter(skips_));
  }
}

size_t ParcelSerializer::number_of(const SkipName& skip) const {
  return std::ranges::find(skips_, skip) - skips_.begin();
}

Label::Extent ParcelSerializer::write(const dispatch::Extent& extent) {
  const Label::Storage number =
      numbers_.try_emplace(extent.storage, rank_, numbers_.size()).first->second;
  storages_.emplace(number, extent.storage);
  return {.storage = number, .begin = extent.begin, .end = extent.end};
}

// Extents are only compared, so an empty storage can stand for another process's.
dispatch::Extent ParcelSerializer::read(const Label::Extent& extent) {
  if (!storages_.contains(extent.storage)) {
    const WeakStorage stand_in = c10::Storage::create_legacy(c10::kCPU).getWeakStorageImpl();
    storages_.emplace(extent.storage, stand_in);
    numbers_.emplace(stand_in, extent.storage);
  }
  return {.storage = storages_.at(extent.storage), .begin = extent.begin, .end = extent.end};
}

Label ParcelSerializer::label_of(const Parcel& parcel) {
  Label label{.value = parcel.value,
              .next_stream = parcel.next_stream,
              .is_postponed = parcel.is_postponed};
  for (const Parcel::Item& item : parcel.items) {
    label.items.push_back({.requires_grad = item.requires_grad, .rows = item.rows});
    if (item.extent) label.items.back().extent = write(*item.extent);
  }
  if (parcel.structure) label.structure = chain_.write_structure(parcel.structure);
  for (const auto& [skip, place] : parcel.skips) label.skips.emplace_back(number_of(skip), place);
  for (const auto& [skip, destination, extent] : parcel.underway) {
    label.underway.push_back(
        {.skip = number_of(skip), .destination = destination, .extent = write(extent)});
  }
  return label;
}

comm::Message ParcelSerializer::open(const Label& label, detail::Tensors tensors) {
  Parcel parcel{
      .value = label.value, .next_stream = label.next_stream, .is_postponed = label.is_postponed};
  for (const Label::Item& item : label.items) {
    parcel.items.push_back({.requires_grad = item.requires_grad,
                            .version = dispatch::version_of(tensors.at(parcel.items.size())),
                            .rows = item.rows});
    if (item.extent) parcel.items.back().extent = read(*item.extent);
  }
  if (label.structure) parcel.structure = chain_.read_structure(*label.structure);
  for (const auto& [skip, place] : label.skips) parcel.skips.emplace_back(skips_.at(skip), place);
  for (const auto& [skip, destination, extent] : label.underway) {
    parcel.underway.push_back(
        {.skip = skips_.at(skip), .destination = destination, .extent = read(extent)});
  }
  return {.tensors = std::move(tensors), .note = std::make_shared<const Parcel>(std::move(parcel))};
}

}  // namespace headrace::pipeline
